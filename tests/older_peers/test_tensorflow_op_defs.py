"""TensorFlow's op definitions, read by `OpDef` and `APIInfo`."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import tensorconv as tc


def test_from_op_def_loads_every_op_with_numpy_dtypes():
    loaded_count, complete_count, errors = 0, 0, []
    for name in dir(tf.raw_ops):
        if (definition := op_def_registry.get(name)) is not None:
            try:
                info = tc.APIInfo.from_op_def(definition)
            except tc.SpecError as error:
                errors.append(str(error))
            else:
                assert tc.OpDef(*info.op_def.__reduce__()[1]) == info.op_def
                loaded_count += 1
                complete_count += len(info.op_def.outputs) == len(definition.output_arg)
    assert [message for message in errors if "has no meaning" not in message] == []
    assert loaded_count > 900
    assert complete_count > 800


def test_from_tensorflow_preserves_attrs():
    _, inferred = tc.APIInfo.from_op_def(op_def_registry.get("AddN")).convert([1, 0.5])
    assert inferred == {"N": 2, "T": "f8"}
    with pytest.raises(tc.SpecError, match="variant has no meaning"):
        tc.OpDef.from_tensorflow(op_def_registry.get("RangeDataset"))
    attrs = tc.OpDef.from_tensorflow(op_def_registry.get("ImageSummary")).attrs
    assert attrs["bad_color"] == "tensor = { dtype: uint8 value: [255, 0, 0, 255] }"
