"""Time whole DataLoader loops with `tc.Collator` and with other collate functions.

Each loop has two persistent workers, and ends with PyTorch tensors in the main process. It needs
PyTorch, TensorDict, transformers and Pillow, and Matplotlib for the chart.
"""

import argparse
import dataclasses
import io
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from matplotlib.figure import Figure
from PIL import Image
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import tensorconv as tc

WORKER_COUNT = 2
COLLATOR, NUMPY, TRANSFORMERS, TENSORDICT = "tc.Collator", "NumPy", "transformers", "TensorDict"
USUAL = "default_collate or pad_sequence"
NAMES = [COLLATOR, USUAL, NUMPY, TRANSFORMERS, TENSORDICT]
TEXT_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}

type Records = Sequence[dict[str, Any]]
type Collate = Callable[[Records], Any]


@dataclasses.dataclass
class Workload:
    """A dataset, and the collate functions that can batch it."""

    name: str
    records: Any
    batch_size: int
    collate_functions: dict[str, Collate]
    counts_toward_goal: bool = True


class JpegDataset:
    """Decodes an image for each record."""

    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": np.array(Image.open(io.BytesIO(self.files[index]))), "label": index}


class CyclicBatchSampler:
    """Yields the indices of `batch_count` batches, and wraps around at the end of the dataset."""

    def __init__(self, workload: Workload) -> None:
        indices, size = range(len(workload.records)), workload.batch_size
        self.batches = [list(indices[i : i + size]) for i in indices[: 1 - size : size]]
        self.batch_count = len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return (self.batches[index % len(self.batches)] for index in range(self.batch_count))


def stack_with_numpy(records: Records) -> dict[str, Any]:
    return {key: np.array([record[key] for record in records]) for key in records[0]}


def stack_with_tensordict(records: Records) -> TensorDict:
    # One consolidated storage crosses to the main process, in place of one per field.
    return TensorDict(stack_with_numpy(records), batch_size=[len(records)]).consolidate()


def pad_with_numpy(records: Records) -> dict[str, Any]:
    shape = len(records), max(len(record["input_ids"]) for record in records)
    batch = {key: np.full(shape, value) for key, value in TEXT_PADDING.items()}
    for key, array in batch.items():
        for index, record in enumerate(records):
            array[index, : len(record[key])] = record[key]
    return batch


def pad_with_torch(records: Records) -> dict[str, Any]:
    return {
        key: pad_sequence([torch.tensor(record[key]) for record in records], True, value)
        for key, value in TEXT_PADDING.items()
    }


def pad_with_tensordict(records: Records) -> TensorDict:
    return TensorDict(pad_with_numpy(records), batch_size=[len(records)]).consolidate()


def make_text_workloads() -> list[Workload]:
    """Tokenize Python's help topics, with a tokenizer that is trained on them."""
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["[PAD]"], show_progress=False)
    model.train_from_iterator(paragraphs, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
    functions: dict[str, Collate] = {
        COLLATOR: tc.Collator(pad=TEXT_PADDING, to="torch"),
        USUAL: pad_with_torch,
        NUMPY: pad_with_numpy,
        TRANSFORMERS: transformers.DataCollatorForSeq2Seq(tokenizer),
        TENSORDICT: pad_with_tensordict,
    }
    pages = ["\n\n".join(paragraphs[i : i + 12]) for i in range(0, len(paragraphs), 6)]
    workloads = []
    for name, texts in ("Text, 32 paragraphs", paragraphs), ("Text, 32 pages", pages):
        rows = tokenizer(texts, truncation=True, max_length=1024)["input_ids"]
        records = [
            {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [*ids[1:], 0]}
            for ids in rows
        ]
        workloads.append(Workload(name, records, 32, functions))
    return workloads


def make_workloads() -> list[Workload]:
    rng = np.random.default_rng(0)

    def make_images(count: int, shape: tuple[int, ...], dtype: str) -> Records:
        images = [rng.integers(0, 256, shape, np.uint8).astype(dtype) for _ in range(count)]
        return [{"image": image, "label": index} for index, image in enumerate(images)]

    def make_features() -> dict[str, Any]:
        return {
            **{f"category_{index}": int(rng.integers(1000)) for index in range(8)},
            **{f"measurement_{index}": rng.random() for index in range(8)},
            **{f"embedding_{index}": rng.random(8, np.float32) for index in range(8)},
        }

    def encode_jpeg(image: Any) -> bytes:
        file = io.BytesIO()
        Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC).save(file, "JPEG")
        return file.getvalue()

    functions: dict[str, Collate] = {
        COLLATOR: tc.Collator(to="torch"),
        USUAL: default_collate,
        NUMPY: stack_with_numpy,
        TRANSFORMERS: transformers.default_data_collator,
        TENSORDICT: stack_with_tensordict,
    }
    images = make_images(256, (224, 224, 3), "uint8")
    float_images = make_images(128, (3, 224, 224), "float32")
    thumbnails = make_images(2048, (32, 32, 3), "uint8")
    features = [make_features() for _ in range(1024)]
    jpegs = JpegDataset([encode_jpeg(record["image"]) for record in thumbnails[:256]])
    return [
        Workload("Images, 64 x 224 x 224 x 3 uint8", images, 64, functions),
        Workload("Images, 32 x 3 x 224 x 224 float32", float_images, 32, functions),
        Workload("Thumbnails, 128 x 32 x 32 x 3 uint8", thumbnails, 128, functions),
        Workload("24 small fields, 64 records", features, 64, functions),
        *make_text_workloads(),
        Workload("Images, 64 decoded from JPEG", jpegs, 64, functions, False),
    ]


def convert_to_tensors(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        key: torch.from_numpy(value) if type(value) is np.ndarray else value
        for key, value in batch.items()
    }


def time_epoch(loader: DataLoader[Any]) -> float:
    """Return the seconds per batch of one epoch."""
    start = time.perf_counter()
    batch_count = sum(1 for _ in map(convert_to_tensors, loader))
    return (time.perf_counter() - start) / batch_count


def check_first_batch(loader: DataLoader[Any], workload: Workload) -> None:
    records = [workload.records[index] for index in range(workload.batch_size)]
    expected = workload.collate_functions[USUAL](records)
    actual = convert_to_tensors(next(iter(loader)))
    if "label" in expected and "labels" in actual:  # transformers renames this key.
        actual["label"] = actual.pop("labels")
    torch.testing.assert_close(actual, expected, check_dtype=False)


def time_workload(workload: Workload, round_count: int, epoch_seconds: float) -> dict[str, float]:
    """Return the median seconds per batch of each collate function, from interleaved rounds."""
    loaders = {}
    for name, collate in workload.collate_functions.items():
        sampler = CyclicBatchSampler(workload)
        loaders[name] = loader = DataLoader(
            workload.records,
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=WORKER_COUNT,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        check_first_batch(loader, workload)
        sampler.batch_count = 4 * WORKER_COUNT
        time_epoch(loader)
        sampler.batch_count = max(sampler.batch_count, int(epoch_seconds / time_epoch(loader)))
    rounds = [[time_epoch(loader) for loader in loaders.values()] for _ in range(round_count)]
    return dict(zip(loaders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def compute_ratios(times: dict[str, float]) -> tuple[float, float]:
    """Return the speedup over the usual collate function, and over the fastest baseline."""
    fastest = min(seconds for name, seconds in times.items() if name != COLLATOR)
    return times[USUAL] / times[COLLATOR], fastest / times[COLLATOR]


def draw_chart(results: dict[str, dict[str, float]], path: Path) -> None:
    """Draw the throughput of each collate function, relative to the usual one."""
    colors = ["#1f6fb2", "#555555", "#8c8c8c", "#b3b3b3", "#d4d4d4"]
    figure = Figure(figsize=(8, 1.4 + 0.85 * len(results)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, (name, color) in enumerate(zip(NAMES, colors, strict=True)):
        speedups = [times[USUAL] / times[name] for times in results.values()]
        positions = np.arange(len(results)) + (index - 2) * 0.17
        bars = axes.barh(positions, speedups, 0.16, color=color, label=name)
        weight = "bold" if name == COLLATOR else "normal"
        axes.bar_label(bars, fmt="{:.1f}x", padding=3, fontsize=8, fontweight=weight)
    axes.set_yticks(range(len(results)), [name.replace(", ", "\n", 1) for name in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("Batches per second, relative to default_collate (pad_sequence for text)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(NAMES), frameon=False, fontsize=9)
    figure.suptitle(f"A whole DataLoader loop with {WORKER_COUNT} workers (longer is faster)")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round per loop")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="workloads with TEXT in the name"
    )
    parser.add_argument("--chart", type=Path, metavar="PATH", help="draw the results into PATH")
    arguments = parser.parse_args()
    round_count, epoch_seconds = (1, 0.05) if arguments.quick else (7, 0.25)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would make fork unsafe.
    print(f"| Time per batch | {' | '.join(NAMES)} | vs usual | vs fastest |")
    print(f"| --- |{' ---: |' * (len(NAMES) + 2)}")
    results, goal_ratios = {}, []
    for workload in make_workloads():
        if arguments.only not in workload.name:
            continue
        times = results[workload.name] = time_workload(workload, round_count, epoch_seconds)
        ratios = compute_ratios(times)
        cells = [f"{times[name] * 1e3:.2f} ms" for name in NAMES] + [f"{r:.1f}x" for r in ratios]
        print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)
        if workload.counts_toward_goal:
            goal_ratios.append(ratios)
    for baseline, values in zip(("usual", "fastest"), zip(*goal_ratios, strict=True), strict=False):
        mean, worst = statistics.geometric_mean(values), min(values)
        print(f"\nWithout decoding, vs {baseline}: mean {mean:.1f}x, worst {worst:.1f}x")
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
