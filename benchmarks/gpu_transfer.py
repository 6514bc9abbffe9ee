"""Time records to a GPU with `tc.stack(device=)`, beside per-field copies and TensorDict.

Each call starts from records on the host and ends when the batch has arrived. It needs a GPU and
PyTorch, and it times TensorDict if that is installed.
"""

import argparse
import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

import tensorconv as tc

type Records = Sequence[dict[str, Any]]
type Batch = dict[str, torch.Tensor]


def stack_with_numpy(records: Records) -> Batch:
    columns = {key: [record[key] for record in records] for key in records[0]}
    return {key: torch.from_numpy(np.array(column)) for key, column in columns.items()}


def copy_fields(collate: Callable[[Records], Batch], records: Records) -> Batch:
    return {key: value.to("cuda", non_blocking=True) for key, value in collate(records).items()}


def copy_pinned_fields(collate: Callable[[Records], Batch], records: Records) -> Batch:
    batch = collate(records)
    return {key: value.pin_memory().to("cuda", non_blocking=True) for key, value in batch.items()}


def copy_consolidated(tensordict: Any, records: Records) -> Batch:
    batch = tensordict.TensorDict(stack_with_numpy(records), batch_size=[len(records)])
    return dict(batch.consolidate().to("cuda").items())


def make_functions() -> dict[str, Callable[[Records], Batch]]:
    functions: dict[str, Callable[[Records], Batch]] = {
        "tc.stack": functools.partial(tc.stack, to="torch", device="cuda")
    }
    for name, collate in ("default_collate", default_collate), ("NumPy", stack_with_numpy):
        functions[name] = functools.partial(copy_fields, collate)
        functions[f"{name}, pinned"] = functools.partial(copy_pinned_fields, collate)
    if importlib.util.find_spec("tensordict"):
        tensordict = importlib.import_module("tensordict")
        functions["TensorDict"] = functools.partial(copy_consolidated, tensordict)
    return functions


def make_field_records(field_count: int, record_count: int) -> Records:
    """Return records whose fields are integers, floats and short vectors, in turn."""
    rng = np.random.default_rng(0)
    makers = [lambda: int(rng.integers(1000)), rng.random, lambda: rng.random(16, np.float32)]
    return [
        {f"field_{index}": makers[index % 3]() for index in range(field_count)}
        for _ in range(record_count)
    ]


def make_image_records(count: int, shape: tuple[int, ...], dtype: str) -> Records:
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, shape, np.uint8).astype(dtype) for _ in range(count)]
    return [{"image": image, "label": index} for index, image in enumerate(images)]


def time_calls(function: Callable[[Records], Batch], records: Records, call_count: int) -> float:
    """Return the seconds per call."""
    start = time.perf_counter()
    for _ in range(call_count):
        function(records)
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count


def time_functions(
    functions: dict[str, Callable[[Records], Batch]], records: Records, round_count: int
) -> list[float]:
    """Return the median seconds per call of each function, from interleaved rounds."""
    for function in functions.values():
        torch.testing.assert_close(function(records), copy_fields(default_collate, records))
    counts = [max(2, int(0.02 / time_calls(each, records, 2))) for each in functions.values()]
    pairs = list(zip(functions.values(), counts, strict=True))
    rounds = [
        [time_calls(each, records, count) for each, count in pairs] for _ in range(round_count)
    ]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round")
    round_count = 1 if parser.parse_args().quick else 9
    jobs = {
        "Ten or more fields": {
            f"{field_count} fields, {record_count} records": make_field_records(
                field_count, record_count
            )
            for field_count, record_count in [(10, 32), (10, 256), (24, 64), (60, 32), (40, 1024)]
        },
        "Large images": {
            "64 x 224 x 224 x 3 uint8": make_image_records(64, (224, 224, 3), "uint8"),
            "32 x 3 x 224 x 224 float32": make_image_records(32, (3, 224, 224), "float32"),
            "256 x 3 x 224 x 224 float32": make_image_records(256, (3, 224, 224), "float32"),
            "8 x 1080 x 1920 x 3 uint8": make_image_records(8, (1080, 1920, 3), "uint8"),
        },
    }
    functions = make_functions()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {tc.CORE} core")
    for job, inputs in jobs.items():
        print(f"\n| {job} | {' | '.join(functions)} | vs fastest |")
        print(f"| --- |{' ---: |' * (len(functions) + 1)}")
        ratios = []
        for name, records in inputs.items():
            times = time_functions(functions, records, round_count)
            ratios.append(min(times[1:]) / times[0])
            cells = " | ".join(f"{seconds * 1e6:,.0f} us" for seconds in times)
            print(f"| {name} | {cells} | {ratios[-1]:.1f}x |", flush=True)
        print(f"\nMean {statistics.geometric_mean(ratios):.1f}x, worst {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
