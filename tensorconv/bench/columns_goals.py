"""The cases for `stack_columns`: one Arrow table, and a whole loop over a dataset."""

import importlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorconv.bench.cases import Case, Job
from tensorconv.bench.inputs import make_paragraphs

_PAD_COLUMNS = Job("stack_columns, padding Arrow lists", 5, 3)
_DATASET_LOOP = Job("a whole loop over an Arrow-backed dataset", 5, 3)

_BATCH_SIZE = 32
_PAD_VALUES = {"input_ids": 0, "labels": -100}
_SETUP = "pad = {'input_ids': tc.Pad(0, mask='mask'), 'labels': -100}"


def _make_table(row_count: int, paragraph_count: int) -> Any:
    """Return tokenized texts that each have `paragraph_count` paragraphs."""
    pyarrow = importlib.import_module("pyarrow")
    paragraphs = itertools.cycle(record["input_ids"] for record in make_paragraphs())
    rows = [
        list(itertools.chain(*itertools.islice(paragraphs, paragraph_count)))
        for _ in range(row_count)
    ]
    return pyarrow.table(
        {
            "input_ids": pyarrow.array(rows),
            "labels": pyarrow.array([[*row[1:], 0] for row in rows]),
            "source": pyarrow.array(np.arange(row_count) % 7),
        }
    )


def _read_lists(table: Any, name: str) -> tuple[Any, Any]:
    """Return the offsets and the values of a list column, with no copy if it has one chunk."""
    column = table.column(name)
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return lists.offsets.to_numpy(), lists.values.to_numpy()


def _allocate_padded(shape: tuple[int, int], value: int) -> Any:
    return np.full(shape, value, np.int64) if value else np.zeros(shape, np.int64)


def _pad_by_mask(table: Any) -> dict[str, Any]:
    batch = {"source": table.column("source").to_numpy()}
    for name, value in _PAD_VALUES.items():
        offsets, values = _read_lists(table, name)
        if "mask" not in batch:
            lengths = offsets[1:] - offsets[:-1]
            batch["mask"] = np.arange(lengths.max(), dtype=lengths.dtype) < lengths[:, None]
        batch[name] = _allocate_padded(batch["mask"].shape, value)
        batch[name][batch["mask"]] = values[offsets[0] : offsets[-1]]
    return batch


def _pad_by_row(table: Any) -> dict[str, Any]:
    batch = {"source": table.column("source").to_numpy()}
    for name, value in _PAD_VALUES.items():
        offsets, values = _read_lists(table, name)
        if "mask" not in batch:
            lengths = offsets[1:] - offsets[:-1]
            batch["mask"] = np.arange(lengths.max(), dtype=lengths.dtype) < lengths[:, None]
        array = batch[name] = _allocate_padded(batch["mask"].shape, value)
        for row, (start, stop) in enumerate(itertools.pairwise(offsets.tolist())):
            array[row, : stop - start] = values[start:stop]
    return batch


def _pad_python_lists(columns: dict[str, Sequence[Any]]) -> dict[str, Any]:
    lengths = np.array(list(map(len, columns["input_ids"])))
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {"source": np.array(columns["source"]), "mask": mask}
    for name, value in _PAD_VALUES.items():
        array = batch[name] = _allocate_padded(mask.shape, value)
        for row, items in enumerate(columns[name]):
            array[row, : len(items)] = items
    return batch


def _make_table_case(name: str, row_count: int, paragraph_count: int, chunk_count: int = 1) -> Case:
    def make_inputs() -> dict[str, Any]:
        table = _make_table(row_count + 100, paragraph_count).slice(100)
        table = table.from_batches(table.to_batches(row_count // chunk_count))
        return {"table": table, "pad_by_mask": _pad_by_mask, "pad_by_row": _pad_by_row}

    baselines = {"mask assignment": "pad_by_mask(table)", "row loop": "pad_by_row(table)"}
    expression = f"{_SETUP}; tc.stack_columns(table, pad=pad)"
    return Case(_PAD_COLUMNS, name, make_inputs, expression, baselines)


def _make_loop_case(name: str, paragraph_count: int, is_shuffled: bool) -> Case:
    def make_inputs() -> dict[str, Any]:
        dataset = importlib.import_module("datasets").Dataset(_make_table(512, paragraph_count))
        order = np.random.default_rng(0).permutation(len(dataset)).reshape(-1, _BATCH_SIZE)
        return {
            "dataset": dataset,
            "tables": dataset.with_format("arrow"),
            "order": order.tolist(),
            "pad_lists": _pad_python_lists,
        }

    source = "map({}.__getitem__, order)" if is_shuffled else f"{{}}.iter({_BATCH_SIZE})"
    # Like a training loop, it frees each batch. Only the last one is returned.
    loop = "collections.deque(({} for columns in {}), 1)[0]"
    expression = loop.format("tc.stack_columns(columns, pad=pad)", source.format("tables"))
    baseline = loop.format("pad_lists(columns)", source.format("dataset"))
    return Case(
        _DATASET_LOOP, name, make_inputs, f"{_SETUP}; {expression}", {"Python objects": baseline}
    )


def generate_cases() -> Iterator[Case]:
    """Yield the cases. Each table has two list columns and a column of numbers."""
    yield _make_table_case("8 paragraphs", 8, 1)
    yield _make_table_case("32 paragraphs", 32, 1)
    yield _make_table_case("256 paragraphs", 256, 1)
    yield _make_table_case("32 pages", 32, 16)
    yield _make_table_case("4,096 paragraphs", 4096, 1)
    yield _make_table_case("64 paragraphs in 2 chunks", 64, 1, 2)
    yield _make_loop_case("paragraphs in order", 1, False)
    yield _make_loop_case("pages in order", 16, False)
    yield _make_loop_case("paragraphs, shuffled", 1, True)
    yield _make_loop_case("pages, shuffled", 16, True)
