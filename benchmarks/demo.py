"""Batch the paragraphs of Python's help topics, padded and packed, and time that against NumPy."""

import functools
import timeit
from collections.abc import Callable
from itertools import batched, chain
from typing import Any

import numpy as np

import tensorconv as tc
from tensorconv.bench.inputs import make_paragraphs
from tensorconv.bench.report import format_duration, format_heading

type Record = dict[str, Any]

BATCH_SIZE = 32
PAD = {"input_ids": tc.Pad(0, multiple_of=8, mask="attention_mask")}
PACK = {"input_ids": tc.Pack(offsets="cu_seqlens", positions="position_ids")}

pad_records = functools.partial(tc.stack, pad=PAD, float_dtype="float32")
pack_records = functools.partial(tc.stack, pack=PACK, float_dtype="float32")


def stack_scalars_with_numpy(records: list[Record]) -> Record:
    stats = [record["stats"] for record in records]
    return {
        "topic": [record["topic"] for record in records],
        "label": np.array([record["label"] for record in records]),
        "stats": {
            "words": np.array([each["words"] for each in stats]),
            "mean_length": np.array([each["mean_length"] for each in stats], np.float32),
        },
    }


def pad_with_numpy(records: list[Record]) -> Record:
    rows = [record["input_ids"] for record in records]
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(-(-lengths.max() // 8) * 8) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    return stack_scalars_with_numpy(records) | {"input_ids": ids, "attention_mask": mask}


def pack_with_numpy(records: list[Record]) -> Record:
    rows = [record["input_ids"] for record in records]
    lengths = np.array([0, *map(len, rows)])
    offsets = lengths.cumsum(dtype=np.int32)
    return stack_scalars_with_numpy(records) | {
        "input_ids": np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1]),
        "cu_seqlens": offsets,
        "position_ids": np.arange(offsets[-1]) - offsets[:-1].repeat(lengths[1:]),
    }


def print_batch(title: str, batch: Record) -> None:
    print(f"\n{title}")
    for key, value in batch.items():
        print(f"  {key}: " + repr(value).replace("\n", "\n" + " " * (len(key) + 4)))


def measure_seconds(collate: Callable[[Any], Record], batches: list[Any]) -> float:
    return min(timeit.repeat(lambda: list(map(collate, batches)), number=1, repeat=15))


def main() -> None:
    records = make_paragraphs()
    print(f"{format_heading()}\n\n{len(records):,} paragraphs of pydoc's topics. The first:")
    print(f"  {records[0]}")
    print_batch("tc.stack of the first 3, padded:", pad_records(records[:3]))
    token_records = [{"input_ids": record["input_ids"]} for record in records[:3]]
    print_batch("Their tokens, packed with no padding:", pack_records(token_records))

    print("\nNothing changes silently:")
    for rows, dtype in ([records[0], {"label": 1}], None), (records, {"input_ids": "uint8"}):
        try:
            tc.stack(rows, pad=PAD, dtype=dtype)
        except tc.TensorconvError as error:
            print(f"  {type(error).__name__}: {error}")

    batches = list(map(list, batched(records, BATCH_SIZE, strict=False)))
    print(f"\nTime for all {len(batches)} batches of {BATCH_SIZE}:")
    for name, collate, baseline in [
        ("padded", pad_records, pad_with_numpy),
        ("packed", pack_records, pack_with_numpy),
    ]:
        for rows in batches:
            tc.nest.map_structure(np.testing.assert_array_equal, collate(rows), baseline(rows))
        seconds, baseline_seconds = (measure_seconds(each, batches) for each in (collate, baseline))
        print(
            f"  {name}: tc.stack {format_duration(seconds)}, "
            f"NumPy {format_duration(baseline_seconds)}, {baseline_seconds / seconds:.1f}x"
        )
    print("`.venv/bin/python -P -m tensorconv.bench` times the rest.")


if __name__ == "__main__":
    main()
