"""The cases that compare tensorconv with itself, to detect performance cliffs on ordinary input."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job

_COMBINED = Job("combined options, against the slowest alone", 0.5, 0.5, select_reference=max)
_IRREGULAR = Job("one irregular row, against none", 0.5, 0.5)
_RECORD_CLASSES = Job("other record classes, against conversion to dicts")

_OPTIONS = {
    "dtype": "{'label': 'int32'}",
    "float_dtype": "'float32'",
    "spec": "tc.convert(rows[0])",
    "missing": "0",
    "pad": "{'features': tc.Pad(0, mask='mask')}",
    "out": "{'weight': np.zeros(len(rows))}",
    "to": "'torch'",
}
_COMBINATIONS = [
    ("spec", "out"),
    ("dtype", "float_dtype", "missing", "pad", "out"),
    ("dtype", "missing", "pad", "to"),
]
# The expression of a regular field, that of the irregular one in row 100, and the options.
_IRREGULAR_FIELDS = {
    "an empty row among tensors": ("torch.ones(1 + i % 9)", "torch.ones(0)", "pad=0"),
    "a null among lists": ("[0.5] * 8", "None", "missing=0"),
    "a tensor subclass": (
        "torch.ones(8)",
        "torch.ones(8).as_subclass(type('Subclass', (torch.Tensor,), {}))",
        "",
    ),
    "a rare dtype": ("np.ones(8, 'f4')", "np.ones(8, ml_dtypes.float8_e4m3fn)", ""),
}
# The expression that makes a record of the dict `r`, and that which makes a dict of the record.
_RECORD_EXPRESSIONS = {
    "frozendict": ("frozendict(r)", "dict(r)"),
    "OrderedDict": ("collections.OrderedDict(r)", "dict(r)"),
    "UserDict": ("collections.UserDict(r)", "dict(r)"),
    "dataclass": ("FlatRecord(**r)", "vars(r).copy()"),
    "BatchEncoding": ("transformers.BatchEncoding(r)", "dict(r)"),
}


@dataclasses.dataclass
class FlatRecord:
    """The fields of `inputs.make_flat_record`."""

    features: Any
    label: Any
    weight: Any


def _make_variables(row_count: int = 256) -> dict[str, Any]:
    return {"rows": list(map(inputs.make_flat_record, range(row_count))), "FlatRecord": FlatRecord}


def _format_stack_call(*names: str) -> str:
    setup = "".join(f"{name} = {_OPTIONS[name]}; " for name in names)
    return f"{setup}tc.stack(rows, {', '.join(f'{name}={name}' for name in names)})"


def _get_label_list(batch: Any) -> Any:
    """Return the one field that all candidates of a case share, whatever their options."""
    return (batch.label if isinstance(batch, FlatRecord) else batch["label"]).tolist()


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    for names in _COMBINATIONS:
        baselines = {name: _format_stack_call(name) for name in names}
        title, expression = ", ".join(names), _format_stack_call(*names)
        yield Case(
            _COMBINED, title, lambda: _make_variables(8), expression, baselines, _get_label_list
        )
    for name, (regular, irregular, options) in _IRREGULAR_FIELDS.items():
        setup = f"rows = [r | {{'features': {regular}}} for i, r in enumerate(rows)]; "
        call = f"tc.stack(rows, {options})"
        expression = f"{setup}rows[100]['features'] = {irregular}; {call}"
        baselines = {"regular rows": setup + call}
        yield Case(_IRREGULAR, name, _make_variables, expression, baselines, _get_label_list)
    for name, (record, as_dict) in _RECORD_EXPRESSIONS.items():
        if name != "frozendict" or sys.version_info >= (3, 15):
            setup = f"rows = [{record} for r in rows]; "
            baselines = {"dicts": f"{setup}tc.stack([{as_dict} for r in rows])"}
            expression = f"{setup}tc.stack(rows)"
            yield Case(
                _RECORD_CLASSES, name, _make_variables, expression, baselines, _get_label_list
            )
