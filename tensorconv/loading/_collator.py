"""`Collator`: a collate function whose batches cross between processes without further copies."""

import functools
import importlib
import sys
from typing import Any

from tensorconv.batching import check_options, stack, stack_into
from tensorconv.errors import ArgumentError


@functools.cache
def _import_transport() -> Any:
    # Only a worker needs it, and it imports multiprocessing, mmap and tempfile.
    return importlib.import_module("tensorconv.loading._transport")


class Collator:
    """A picklable collate function that takes the options of `stack`, except `out`.

    Call it with a sequence of records, or with the columns that `stack_columns` accepts. The
    result equals that of `stack`. In a worker process, a large batch is written straight into
    shared memory, which is reused only after the consumer has released the batch.

    Raises:
        ArgumentError: An option is invalid. This is checked at once, not in the worker.

    >>> collate = tc.Collator(pad={"ids": 0})
    >>> collate([{"ids": [5, 6]}, {"ids": [7]}])
    {'ids': array([[5, 6],
                   [7, 0]])}
    """

    def __init__(self, **options: Any) -> None:
        if options.get("out") is not None:
            message = "Collator does not take out: each batch would overwrite the previous one"
            raise ArgumentError(message, ())
        check_options(**options)
        self._options, self._stack = options, functools.partial(stack, **options)
        target = options.get("to", "numpy")
        is_on_host = str(options.get("device")) in ("None", "cpu")
        self._shared_target = target if is_on_host and target in ("numpy", "torch") else None

    def __call__(self, records: Any, /) -> Any:
        """Return the batch of `records`."""
        # A process that has not imported multiprocessing is not one of its workers.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() and self._shared_target:
            transport = _import_transport()
            transport.register_reducers(self._shared_target)
            return stack_into(records, transport.allocate_shared_arrays, **self._options)
        if type(records) is list:
            return self._stack(records)
        return stack_into(records, None, **self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), ()

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({options})"
