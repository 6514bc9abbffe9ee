"""Runs a graph that was built with `Graph.as_default`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorconv import nest
from tensorconv.conversion.context import GRAPH, set_context_var
from tensorconv.errors import (
    ArgumentTypeError,
    ConversionError,
    GraphError,
    ShapeError,
    describe,
    prefix_error_path,
)
from tensorconv.tensors.conversion import convert_to_tensor
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import SESSIONS, Graph, Operation, OutputRef, SymbolicTensor
from tensorconv.tensors.programs import compile_program
from tensorconv.tensors.shapes import are_compatible
from tensorconv.tensors.variables import Variable


def _is_graph_element(value: object) -> bool:
    return hasattr(value, "_as_graph_element")


class Session:
    """Runs the part of a graph that is needed. In a `with` block it is the default for `eval`.

    >>> with tc.Graph().as_default() as graph:
    ...     x = tc.placeholder("float32", [None])
    ...     fetches = {"double": 2 * x, "total": x.sum()}
    >>> tc.Session(graph).run(fetches, {x: [1, 2]})
    {'double': array([2., 4.], dtype=float32), 'total': array(3., dtype=float32)}
    """

    __module__ = "tensorconv"

    def __init__(self, graph: Graph | None = None) -> None:
        selected = GRAPH.get() if graph is None else graph
        if not isinstance(selected, Graph):
            raise ArgumentTypeError(f"a session needs a Graph, got {describe(graph)}", ())
        self.graph: Graph = selected
        self._compile_cached = functools.lru_cache(maxsize=32)(compile_program)

    def __enter__(self) -> Session:
        SESSIONS.set((*SESSIONS.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        SESSIONS.set(SESSIONS.get()[:-1])

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """Return a structure like `fetches`, with an ndarray for each tensor.

        Args:
            fetches: Tensors, variables, operations (which give `None`) or names, in any structure.
            feed_dict: Values for placeholders, or for any other tensors. They convert exactly.
        """
        if not isinstance(feed_dict, Mapping | None):
            raise ArgumentTypeError(f"feed_dict must be a dict, got {describe(feed_dict)}", ())
        leaves, treedef = nest.flatten_with_treedef(fetches, is_leaf=_is_graph_element)
        elements = [
            leaf if isinstance(leaf, EagerTensor | Variable) else self.graph.as_graph_element(leaf)
            for leaf in leaves
        ]
        outputs = tuple(e._source for e in elements if type(e) is SymbolicTensor)
        targets = tuple(e for e in elements if type(e) is Operation)
        with set_context_var(GRAPH, None):
            feeds = dict([self._convert_feed(*item) for item in (feed_dict or {}).items()])
            results = iter(
                self._compile_cached(tuple(feeds), outputs, targets).run(list(feeds.values()))
            )
            return treedef.unflatten([_get_fetched_value(element, results) for element in elements])

    def _convert_feed(self, key: Any, value: Any) -> tuple[OutputRef, Any]:
        tensor = self.graph.as_graph_element(key)
        if type(tensor) is not SymbolicTensor:
            raise GraphError(f"only a tensor can be fed, got {tensor!r}", ())
        try:
            array = convert_to_tensor(value, tensor.dtype).numpy()
        except ConversionError as error:
            raise prefix_error_path(error, "feed_dict", (tensor.name,)) from None
        if not are_compatible(tensor._dims, array.shape):
            reason = f"the value has shape {array.shape}, but the tensor has {tensor.shape}"
            raise ShapeError(f"feed_dict[{tensor.name!r}]: {reason}", (tensor.name,))
        return tensor._source, array


def _get_fetched_value(element: Any, results: Any) -> Any:
    if type(element) is Operation:
        return None
    return np.array(next(results) if type(element) is SymbolicTensor else element)
