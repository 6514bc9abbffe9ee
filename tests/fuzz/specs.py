"""Coverage-guided fuzzing of the spec parser. It needs atheris, and takes libFuzzer's arguments.

python tests/fuzz/specs.py -max_total_time=600
"""

import pickle
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorconv.signatures"]):
    import tensorconv as tc
    import tensorconv.signatures

ATTRS = {"T": "type", "L": "list(type)", "N": "int", "k": "int?", "s": "shape"}
SEEDS = [
    "N * T",
    "N * T[N, k, _]?",
    "float32[..., 3]",
    "L?[n, *batch, 0]",
    "T[*s]",
    "int? >= -2 = 10",
    "{'a'}? = None",
    "list({half, numbertype, qint8}) >= 1 = [DT_FLOAT]",
    "{'a', \"b\\n\\x41\"} = 'a'",
    "list(shape) = [[2, -1], { dim { size: 2 } }, { unknown_rank: true }]",
    "tensor = { dtype: DT_INT32 int_val: 5 }",
    "tensor = { dtype: DT_FLOAT tensor_shape { dim { size: 2 } } float_val: 0.1 }",
    "tensor = { dtype: string value: ['a'] }",
    "tensor = [[0.5, -inf], [1e3, true]]",
    "list(float) = [nan, 1]",
    "bool = true",
]


def check_spec(data):
    """Any text is a spec that survives pickling and compiles, or an error with a column."""
    text = data.decode(errors="replace")
    for specs in (
        {"attrs": {"a": text}},
        {"inputs": {"x": text}, "attrs": ATTRS},
        {"inputs": {"x": "T[n, *batch]"}, "attrs": ATTRS, "outputs": {"y": text}},
    ):
        try:
            op_def = tc.OpDef("Fuzzed", **specs)
        except tc.SpecError as error:
            assert "column" in str(error)  # noqa: PT017
        else:
            assert pickle.loads(pickle.dumps(op_def)) == op_def
            tc.register_op("Fuzzed", abs, **specs, replace=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS):
            Path(corpus, str(index)).write_text(seed)
        atheris.Setup([*sys.argv, corpus], check_spec)
        atheris.Fuzz()
