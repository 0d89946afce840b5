"""A graph from Dynamo in the compile cache, so that a hit needs no AOTAutograd and no MLIR.

Where a graph has no place there, its regions' plans still do.
"""

import operator
import pickle
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from npucc.capture import nodes
from npucc.capture.control import modules_of
from npucc.compiler import cache
from npucc.compiler.cache.keys import Unknowable
from npucc.dialects.targets import Target
from npucc.torch_internals import autograd_cache
from npucc.torch_internals.operators import OpOverload, is_custom, overloads
from npucc.torch_internals.size_expressions import Symbolic, expression_of, hint_of
from npucc.torch_internals.symbols import free_symbols
from npucc.torch_internals.tensor_kinds import in_dual_level, is_dense, is_plain, storage_of

_KNOWN_PACKAGES = "torch", "npucc", "builtins", "math", "_operator", "operator"
_CONTROL_FLOW = "cond", "while_loop", "scan", "map_impl"
_TEXTS = bool, int, float, complex, str, type(None), type(...), range
_TEXTS += torch.dtype, torch.device, torch.layout, torch.memory_format  # type: ignore[assignment]


@dataclass(frozen=True)
class TraceStore:
    entry: cache.Entry

    def read(self) -> Any:
        return self.entry.read()

    def write(self, value: Any) -> None:
        self.entry.write(value, _reduced)

    def packed(self, value: Any) -> bytes | None:
        return self.entry.pickled(value, _reduced)

    unpacked = staticmethod(pickle.loads)


def store_for(
    module: torch.nn.Module, inputs: Sequence[Any], target: Target, options: Any
) -> TraceStore | None:
    if not isinstance(module, GraphModule):
        return None

    def key() -> Any:
        cache.require_plain_lowering()
        if (state := autograd_cache.tracing_state()) is None or in_dual_level():
            raise Unknowable("a mode, a transform or a formula takes part in tracing")
        # AOTAutograd makes inputs of these, such as an optimizer's states.
        held = dict(module.named_parameters(remove_duplicate=False))
        held |= module.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
        _require_plain(module, [*held.values(), *inputs])
        graphs = [
            [_node(node, held if part is module else ()) for node in part.graph.nodes]
            for part in modules_of(module)
        ]
        return options, state, _value(held), _value(list(inputs)), graphs

    entry = cache.Entry.of("trace", target, key)
    return None if entry is None else TraceStore(entry)


def _require_plain(module: GraphModule, inputs: Sequence[Any]) -> None:
    """An entry keeps only the guards on sizes that are inputs, and none on how inputs overlap."""
    storages = [storage_of(x) for x in inputs if isinstance(x, torch.Tensor)]
    if len(set(storages)) < len(storages):
        raise Unknowable("inputs share a storage")
    examples = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    sizes = {expression_of(x) for x in examples if isinstance(x, torch.SymInt)}
    if not all(free_symbols(x) <= sizes for x in examples if isinstance(x, torch.Tensor)):
        raise Unknowable("a dynamic size is no input")


def _node(node: Node, inputs: Container[Any]) -> Any:
    is_constant = node.op == "get_attr" and node.target not in inputs and not _is_graph(node)
    if node.op == "call_module" or is_constant:
        raise Unknowable(f"the graph holds {node.target}")
    if "custom" in node.meta or "recompute" in node.meta:
        raise Unknowable(f"{node.name} is annotated")
    stack = [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    values = map(_value, (node.args, node.kwargs, node.meta.get("example_value")))
    return node.name, node.op, _target(node), *values, nodes.source_line(node), stack


def _is_graph(attribute: Node) -> bool:
    held = operator.attrgetter(str(attribute.target))(attribute.graph.owning_module)
    return isinstance(held, GraphModule)


def _target(node: Node) -> str:
    """A name that stands for the same code in every process with this torch and this npucc."""
    target: Any = node.target
    if isinstance(target, str):
        return target
    if isinstance(target, autograd_cache.HigherOrderOperator):
        name, is_known = target.name(), target.name() in _CONTROL_FLOW
    elif ops := overloads(target):
        name, is_known = str(target), not any(map(is_custom, ops))
    else:
        module = getattr(target, "__module__", None) or ""
        name = f"{module}.{getattr(target, '__qualname__', '<')}.{getattr(target, '__name__', '')}"
        package = module.partition(".")[0]
        is_known = package in _KNOWN_PACKAGES and autograd_cache.is_safe(node)
        is_known = is_known or (package == "npucc" and "<" not in name)
    if not is_known:
        raise Unknowable(f"{name} may be traced otherwise in another process")
    return name


def _value(x: Any) -> Any:
    if isinstance(x, Node):
        return "node", x.name
    if isinstance(x, _TEXTS) and type(x) in _TEXTS:
        return repr(x)
    if isinstance(x, tuple | list):
        return type(x).__name__, *map(_value, x)
    if isinstance(x, dict):
        return "dict", *map(_value, x.items())
    if isinstance(x, slice):
        return "slice", *map(_value, (x.start, x.stop, x.step))
    if isinstance(x, Symbolic):  # kernels are tuned for the hint
        return "symbolic", str(expression_of(x)), repr(hint_of(x))
    if isinstance(x, torch.Tensor) and x.is_cpu and x.layout == torch.strided and is_plain(x):
        layout = *x.shape, *x.stride(), x.storage_offset()
        flags = x.requires_grad, x.is_leaf, x.is_inference(), x.is_conj(), x.is_neg()
        return type(x).__name__, str(x.dtype), _value(layout), flags
    raise Unknowable(f"the graph has a {type(x).__name__} that no key can describe")


@dataclass(frozen=True)
class _Earlier:
    """A node, by its place in its graph."""

    position: int


def _reduced(value: Any) -> Any:
    """A graph module's own pickle is its source, which would have to be traced anew."""
    if isinstance(value, OpOverload):
        return _op, (str(value),)
    if isinstance(value, Symbolic) or (isinstance(value, torch.Tensor) and not is_dense(value)):
        raise pickle.PicklingError(f"a {type(value).__name__} belongs to one trace")
    if not isinstance(value, GraphModule):
        return NotImplemented
    places: dict[Node, Any] = {node: _Earlier(n) for n, node in enumerate(value.graph.nodes)}
    listing = [(x.op, x.target, *map_arg((x.args, x.kwargs), places.get), x.name) for x in places]
    names = (str(node.target) for node in value.graph.find_nodes(op="get_attr"))
    return _module, (listing, {name: operator.attrgetter(name)(value) for name in names})


def _op(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


def _module(listing: Sequence[Any], attributes: dict[str, Any]) -> GraphModule:
    graph, made = Graph(), list[Node]()
    for op, target, *arguments, name in listing:
        args, kwargs = map_aggregate(
            tuple(arguments), lambda x: made[x.position] if isinstance(x, _Earlier) else x
        )
        made.append(graph.create_node(op, target, args, kwargs, name))
    return GraphModule(attributes, graph)
