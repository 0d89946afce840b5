"""Lets an integer tensor of rank 0 be an index while tracing, as in `cache[:, position] = key`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, map_arg
from torch.overrides import TorchFunctionMode

from npucc.capture import nodes
from npucc.torch_internals.tensor_kinds import is_transformed

_INDEXING = torch.Tensor.__getitem__, torch.Tensor.__setitem__
_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64


class IndexByItem(TorchFunctionMode):
    """Eager takes such an index's `item` too, but in a way that tracing cannot follow."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _INDEXING:
            args = *_selected(args[0], args[1]), *args[2:]
        return function(*args, **kwargs or {})


def index_by_item(graph: Graph) -> None:
    """The same for a graph from Dynamo, which has each indexing as Python's operator."""
    for function, by_item in ((operator.getitem, _getitem), (operator.setitem, _setitem)):
        for node in graph.find_nodes(op="call_function", target=function):
            x, *index = map_arg(node.args[:2], lambda each: each.meta.get("example_value"))
            if isinstance(x, torch.Tensor) and any(map(_is_position, nodes.leaves(index))):
                with graph.inserting_before(node):
                    new = graph.call_function(by_item, node.args)
                node.replace_all_uses_with(new, propagate_meta=True)
                graph.erase_node(node)


def _getitem(x: torch.Tensor, index: Any) -> torch.Tensor:
    x, index = _selected(x, index)
    return x[index]


def _setitem(x: torch.Tensor, index: Any, value: Any) -> None:
    x, index = _selected(x, index)
    x[index] = value


def _selected(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """`x` after the selections that those indices make, and the rest of the index."""
    entries = list(map(_with_items, index if isinstance(index, tuple) else (index,)))
    if not any(isinstance(each, torch.SymInt) for each in entries):
        return x, tuple(entries) if isinstance(index, tuple) else entries[0]
    dim, rest = 0, []
    for position, entry in enumerate(entries):
        if isinstance(entry, torch.SymInt):
            x = x.select(dim, entry)
            continue
        rest.append(entry)
        later = sum(map(_dims_taken, entries[position + 1 :]))
        dim = x.dim() - later if entry is ... else dim + _dims_taken(entry)
    return x, tuple(rest)


def _with_items(entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(_with_items(entry.start), _with_items(entry.stop), entry.step)
    return entry.item() if _is_position(entry) else entry


def _is_position(entry: Any) -> bool:
    is_number = isinstance(entry, torch.Tensor) and entry.dim() == 0 and entry.dtype in _INTEGERS
    return is_number and not is_transformed(entry)  # in a vmap it is many


def _dims_taken(entry: Any) -> int:
    if isinstance(entry, list):
        entry = torch.as_tensor(entry)
    if isinstance(entry, torch.Tensor):
        return 1 if entry.dtype in _INTEGERS else entry.dim()  # or else it is a mask
    return 0 if entry is None or entry is ... or isinstance(entry, bool) else 1
