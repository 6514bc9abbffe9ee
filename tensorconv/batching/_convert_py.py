"""Converting the fields of one structure."""

from typing import Any

from tensorconv.batching import _fields
from tensorconv.batching._context import BatchContext
from tensorconv.batching._device_rows import download_leaves
from tensorconv.batching._lookup_py import flatten_record, get_plan
from tensorconv.batching._options import CONVERT, Options
from tensorconv.batching._outputs_py import finish_batch
from tensorconv.nest._diagnostics import IsLeaf


def convert_structure(
    options: Options, structure: Any, exporter: Any, copy: bool | None, is_leaf: IsLeaf
) -> Any:
    """Return the result of `convert`."""
    leaves, treedef = flatten_record(structure, options.guide, CONVERT, is_leaf)
    plan = get_plan(options, treedef)
    context = BatchContext(options, plan, treedef, is_leaf, exporter, [], {}, [])
    context.copy = copy
    has_device = exporter is not None and exporter.device is not None
    finished_indices = download_leaves(context, leaves) if has_device else ()
    outputs = [
        leaf if index in finished_indices else _fields.finish_field(context, index, leaf)
        for index, leaf in enumerate(leaves)
    ]
    owned = copy or [type(leaf) in (list, bool, int, float) for leaf in leaves]
    return finish_batch(context, outputs, owned, None)
