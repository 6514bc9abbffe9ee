"""How the arrays of a batch travel from a worker process to the consumer.

A batch is an ordinary structure of ordinary arrays. Only `multiprocessing`'s pickler, and only in
a worker that has run a `Collator`, knows the reducers of this module. They look at each array as
it is when it is sent, so code may edit the batch until then.
"""

import functools
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorconv.adapters import AdapterError, read_value
from tensorconv.adapters.buffer_layout import (
    SMALL_FIELD_RATIO,
    ArrayLayout,
    compute_offsets,
    compute_sizes,
)
from tensorconv.adapters.torch import NUMPY_DTYPE_NAMES
from tensorconv.loading._pool import SegmentPool
from tensorconv.loading._segments import (
    SEQUENCE_NUMBER,
    ConsumerLease,
    WorkerLease,
    receive_segment,
)

type Array = npt.NDArray[Any]
type Reducer = Callable[[Any], Any]
type Reduction = tuple[Callable[..., Any], tuple[Any, ...]]

MIN_SEGMENT_SIZE = 32 * 1024  # A smaller batch travels in the pickle.
MIN_SHARED_ARRAY_SIZE = 4 * 1024  # So does a smaller field of a large batch.
EXIT_TIMEOUT_SECONDS = 300.0


def _is_data_loader_worker() -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and module.get_worker_info() is not None


@functools.cache
def _get_pool() -> SegmentPool:
    pool = SegmentPool()
    # A segment cannot be opened after its worker has exited. A DataLoader stops its workers only
    # when it needs no more batches. The priority orders this after the flush of every queue.
    timeout = 0.0 if _is_data_loader_worker() else EXIT_TIMEOUT_SECONDS
    Finalize(None, pool.close, (timeout,), exitpriority=-10)
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=pool.reset_after_fork)
        os.register_at_fork(after_in_child=_get_pool.cache_clear)
        os.register_at_fork(after_in_child=register_reducers.cache_clear)
    return pool


def allocate_shared_arrays(layouts: list[ArrayLayout]) -> list[Array | None] | None:
    """Return arrays in one segment, with `None` for each array that travels in the pickle."""
    sizes = [size if size >= MIN_SHARED_ARRAY_SIZE else 0 for size in compute_sizes(layouts)]
    offsets, total_size = compute_offsets(sizes)
    if total_size < MIN_SEGMENT_SIZE:
        return None
    if (lease := _get_pool().allocate(total_size)) is None:
        return None
    # The consumer copies a small field, so that keeping it keeps no segment.
    lease.max_copied_size = max(sizes) // SMALL_FIELD_RATIO
    return [
        np.ndarray(shape, dtype, lease, offset) if size else None
        for (shape, dtype), offset, size in zip(layouts, offsets, sizes, strict=True)
    ]


@functools.cache
def register_reducers(target: str) -> None:
    """Make `multiprocessing` send the arrays of `target`, "numpy" or "torch", efficiently."""
    _get_pool()
    ForkingPickler.register(WorkerLease, functools.partial(_reduce_lease, _is_data_loader_worker()))
    cls = importlib.import_module("torch").Tensor if target == "torch" else np.ndarray
    previous_reducer = ForkingPickler(io.BytesIO()).dispatch_table.get(cls, _reduce_by_default)
    if target == "torch":
        reducer = _make_tensor_reducer(previous_reducer)
    else:
        reducer = functools.partial(_reduce_ndarray, previous_reducer)
    ForkingPickler.register(cls, reducer)


def _reduce_by_default(value: Any) -> Any:
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _reduce_lease(is_data_loader_worker: bool, lease: WorkerLease) -> Reduction:
    # The pickler memoizes the lease, so this runs once for all the arrays of a message.
    pool, data = _get_pool(), lease.segment.data[: lease.size]
    if not (is_data_loader_worker and pool.mark_sent(lease)):
        # After a synchronous send, as through a pipe, the worker may edit the batch again.
        if (snapshot := pool.allocate(lease.size)) is None or not pool.mark_sent(snapshot):
            return bytes, (bytes(data),)
        lease = snapshot
        lease.segment.data[: lease.size] = data
    segment = lease.segment
    return receive_segment, (*segment.handle, segment.header[SEQUENCE_NUMBER], lease.is_sparse)


def _sort_axes(array: Array) -> list[int]:
    """Return the axes of `array` from the largest stride to the smallest."""
    return sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)


def _describe_shared_array(array: Array, address: int) -> tuple[Any, ...] | None:
    """Return the arguments of `_rebuild_shared_array`, if `array` is a dense part of a segment."""
    if not (array.flags.c_contiguous or array.transpose(_sort_axes(array)).flags.c_contiguous):
        return None
    if (location := _get_pool().find_lease(address)) is None:
        return None
    lease, offset = location
    is_small = array.nbytes <= lease.max_copied_size
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    return lease, offset, array.shape, dtype, array.strides, is_small


def _rebuild_shared_array(
    source: ConsumerLease | bytes,
    offset: int,
    shape: tuple[int, ...],
    dtype: npt.DTypeLike,
    strides: tuple[int, ...],
    is_small: bool,
) -> Array:
    array: Array = np.ndarray(shape, dtype, source, offset, strides)
    if is_small or isinstance(source, bytes):
        return array.copy("K")
    return array if source.claim_range(offset, offset + array.nbytes) else array.copy("K")


def _reduce_ndarray(previous_reducer: Reducer, array: Array) -> Any:
    is_candidate = array.base is not None and array.nbytes >= MIN_SHARED_ARRAY_SIZE
    if is_candidate and (arguments := _describe_shared_array(array, array.ctypes.data)):
        return _rebuild_shared_array, arguments
    return previous_reducer(array)


def _describe_shared_copy(array: Array) -> tuple[Any, ...] | None:
    """Copy a large `array` to a segment, with the same axis order, and describe the copy."""
    axes = _sort_axes(array)
    source = array.transpose(axes)
    (target,) = allocate_shared_arrays([(source.shape, source.dtype)]) or [None]
    if target is None:
        return None
    target[...] = source
    return _describe_shared_array(target.transpose(np.argsort(axes).tolist()), target.ctypes.data)


def _make_tensor_reducer(previous_reducer: Reducer) -> Reducer:
    """Return the reducer for PyTorch tensors."""
    torch, is_data_loader_worker = sys.modules["torch"], _is_data_loader_worker()
    dtype_chars = {getattr(torch, name): np.dtype(name).char for name in NUMPY_DTYPE_NAMES}

    def reduce_tensor(tensor: Any) -> Any:
        # All that a DataLoader worker sends is a batch. Another process may rely on PyTorch's
        # sharing for its other tensors, whose storage is resizable, unlike that of a `Collator`.
        if not is_data_loader_worker and _may_be_shared(tensor):
            return previous_reducer(tensor)
        try:
            array = read_value(tensor, True)
        except AdapterError:  # For example, the tensor requires grad or is on a GPU.
            return previous_reducer(tensor)
        dtype_char = dtype_chars.get(tensor.dtype)
        if type(array) is not np.ndarray or dtype_char is None:
            if tensor.is_nested or not tensor.is_floating_point():
                return previous_reducer(tensor)
            bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
            return _reinterpret_tensor, (bits, tensor.dtype)
        if array.nbytes >= MIN_SHARED_ARRAY_SIZE and not tensor.is_neg() and not tensor.is_conj():
            if arguments := _describe_shared_array(array, tensor.data_ptr()):
                return _rebuild_shared_tensor, arguments
            if tensor.is_shared():
                return previous_reducer(tensor)
            if arguments := _describe_shared_copy(array):
                return _rebuild_shared_tensor, arguments
        return _rebuild_tensor, (array.shape, dtype_char, array.tobytes())

    return reduce_tensor


def _may_be_shared(tensor: Any) -> bool:
    if tensor.layout is not sys.modules["torch"].strided:
        return True
    storage = tensor.untyped_storage()
    return bool(storage.resizable() or storage.is_shared())


@functools.cache
def _get_from_numpy() -> Callable[[Array], Any]:
    from_numpy: Callable[[Array], Any] = importlib.import_module("torch").from_numpy
    return from_numpy


def _rebuild_tensor(shape: tuple[int, ...], dtype: str, data: bytes) -> Any:
    return _get_from_numpy()(np.ndarray(shape, dtype, bytearray(data)))


def _rebuild_shared_tensor(*arguments: Any) -> Any:
    return _get_from_numpy()(_rebuild_shared_array(*arguments))


def _reinterpret_tensor(bits: Any, dtype: Any) -> Any:
    return bits.view(dtype)
