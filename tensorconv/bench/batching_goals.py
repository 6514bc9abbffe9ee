"""The cases for packing, and for padding images and spectrograms."""

import functools
import importlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.bench import inputs
from tensorconv.bench.cases import Case, Job, define_inputs

PACK = Job("pack, with offsets and positions", 6, 4)
PAD_ARRAYS = Job("padding images and spectrograms", 1.5, 1)


def pack_with_numpy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Pack token rows with `np.fromiter`, `cumsum` and `repeat`."""
    sequences = [row["input_ids"] for row in rows]
    lengths = np.fromiter(map(len, sequences), np.int64, len(rows))
    offsets = np.zeros(len(rows) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    total = int(offsets[-1])
    return {
        "input_ids": np.fromiter(itertools.chain.from_iterable(sequences), np.int64, total),
        "label": np.array([row["label"] for row in rows]),
        "offsets": offsets,
        "positions": np.arange(total) - np.repeat(offsets[:-1], lengths),
    }


def _make_token_rows(row_count: int) -> list[dict[str, Any]]:
    paragraphs = random.Random(0).sample(inputs.make_paragraphs(), row_count)
    return [{"input_ids": row["input_ids"], "label": row["label"]} for row in paragraphs]


def _make_images(count: int, low: int, high: int, dtype: str) -> list[Any]:
    generator = np.random.default_rng(0)
    sizes = generator.integers(low, high, (count, 2))
    return [generator.integers(256, size=(3, *size)).astype(dtype) for size in sizes]


def _make_spectrograms(count: int, low: int, high: int) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.random((80, n), np.float32) for n in generator.integers(low, high, count)]


def pad_with_slices(rows: list[Any], make_zeros: Callable[..., Any]) -> Any:
    """Pad the last two axes of `rows` with one slice assignment for each row."""
    height, width = max(row.shape[-2] for row in rows), max(row.shape[-1] for row in rows)
    batch = make_zeros((len(rows), *rows[0].shape[:-2], height, width), dtype=rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index, ..., : row.shape[-2], : row.shape[-1]] = row
    return batch


def _convert_to_tensors(arrays: list[Any]) -> list[Any]:
    return list(map(importlib.import_module("torch").from_numpy, arrays))


def generate_cases() -> Iterator[Case]:
    """Yield the cases."""
    for row_count in 8, 64, 1024:
        yield Case(
            PACK,
            f"{row_count:,} paragraphs",
            define_inputs(
                rows=functools.partial(_make_token_rows, row_count),
                pack_rows=lambda: pack_with_numpy,
            ),
            "pack = {'input_ids': tc.Pack(offsets='offsets', positions='positions')}; "
            "tc.stack(rows, pack=pack)",
            {"NumPy": "pack_rows(rows)"},
        )
    for name, make_rows, axis in (
        ("64 thumbnails", functools.partial(_make_images, 64, 24, 64, "uint8"), (1, 2)),
        ("16 images", functools.partial(_make_images, 16, 160, 256, "uint8"), (1, 2)),
        ("8 large float images", functools.partial(_make_images, 8, 480, 800, "float32"), (1, 2)),
        ("8 short spectrograms", functools.partial(_make_spectrograms, 8, 50, 200), -1),
        ("32 spectrograms", functools.partial(_make_spectrograms, 32, 200, 1500), -1),
    ):
        tensors = "tensors = to_tensors(rows); zeros = torch.zeros; "
        yield Case(
            PAD_ARRAYS,
            name,
            define_inputs(
                rows=make_rows,
                pad_rows=lambda: pad_with_slices,
                to_tensors=lambda: _convert_to_tensors,
            ),
            f"pad = tc.Pad(axis={axis}); tc.stack(rows, pad=pad)",
            {"NumPy": "pad_rows(rows, np.zeros)", "PyTorch": f"{tensors}pad_rows(tensors, zeros)"},
            np.asarray,
        )
