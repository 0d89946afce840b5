"""Draw with eager's generator ahead of the kernels, so that a random op does not cut the graph.

    y, kept = native_dropout(x, 0.1, True)

becomes

    kept = bernoulli_(empty_strided(x.shape, ...), 0.9)         on the host, which needs no `x`
    y = x * kept * (1 / 0.9)                                    in the kernel that computes `x`

The host keeps the order of its nodes, and so of the draws. This comes after autograd's partitioner,
which might otherwise merge or repeat the pieces.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from npucc.capture import nodes, noise
from npucc.capture.decompositions import decompositions
from npucc.compiler.cache.pickles import made_by
from npucc.torch_internals.bernoulli import quick_bernoulli
from npucc.torch_internals.decomposition_tables import traced
from npucc.torch_internals.dispatcher import without_modes
from npucc.torch_internals.operators import OpOverload, is_random
from npucc.torch_internals.repeated_draws import run_and_save_rng_state, run_with_rng_state
from npucc.torch_internals.symbols import statically_known_true, sym_eq

aten = torch.ops.aten

_AHEAD = "npucc_drawn_ahead"
_LIKES = (aten.rand_like, aten.randn_like, aten.randint_like)
_PLACE_OF_OP: dict[Any, int] = {run_and_save_rng_state: 0, run_with_rng_state: 1}


def draw_ahead(graph: Graph) -> None:
    for draw in _draws(graph):
        if formula := _formula(draw):
            _split(draw, formula)
    for draw in _draws(graph):
        _read_only_the_shape(draw)
        _flip_in_vectors(draw.call)


def is_drawn_ahead(node: Node) -> bool:
    """Whether the node is such a draw, or the blank tensor that one fills."""
    return _AHEAD in node.meta


@dataclass(frozen=True)
class _Draw:
    """A call of a random op. In a checkpoint it is wrapped, to save or restore the generator."""

    call: Node

    @property
    def _start(self) -> int:
        return _PLACE_OF_OP.get(self.call.target, -1) + 1

    @property
    def op(self) -> Any:
        return self.call.args[self._start - 1] if self._start else self.call.target

    @property
    def args(self) -> tuple[Any, ...]:
        return self.call.args[self._start :]

    @property
    def saves_state(self) -> bool:
        return self.call.target is run_and_save_rng_state

    @property
    def value(self) -> Any:
        return nodes.value(self.call)[1] if self.saves_state else nodes.value(self.call)

    def wrapped(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """The target and arguments of another op's call, wrapped as this one is."""
        if not self._start:
            return op, args
        return self.call.target, (*self.call.args[: self._start - 1], op, *args)


def _draws(graph: Graph) -> list[_Draw]:
    return [draw for draw in map(_Draw, graph.nodes) if is_random(draw.op)]


def _one_sample(fill: noise.Fill, weights: Tensor, *_: Any) -> Tensor:
    speeds = weights / fill(aten.exponential_.default, torch.empty_like(weights))
    return noise.if_probabilities(weights, speeds.argmax(-1, keepdim=True))


def _as_it_lies(op: OpOverload, fill: noise.Fill, x: Tensor, *parameters: Any) -> Tensor:
    return fill(op, x.new_empty_strided(x.shape, x.stride()), *parameters).clone()


def _keeps_its_layout(draw: _Draw) -> bool:
    operand = nodes.values(draw.args[0])
    return statically_known_true(sym_eq(operand.stride(), draw.value.stride()))


def _was_in_place(draw: _Draw) -> bool:
    """Of the fills, only `bernoulli` has a functional form that users write."""
    _, source = (draw.call.meta.get("source_fn_stack") or [(None, draw.op)])[-1]
    name = getattr(source, "__name__", source)
    return draw.op in noise.FILLS and name not in ("bernoulli", "bernoulli.p")


def _formula(draw: _Draw) -> Callable[..., Any] | None:
    """Eager judges what is out of the ordinary."""
    args = nodes.values(draw.args)
    tensors = [x for x in args if isinstance(x, Tensor)]
    if draw.call.kwargs or not tensors or any(x.layout != torch.strided for x in tensors):
        return None
    # Eager's numbers depend on the layout, which tracing does not always keep.
    if _was_in_place(draw) and not _keeps_its_layout(draw):
        return functools.partial(_as_it_lies, noise.FILLS[draw.op])
    if not tensors[-1].is_floating_point():
        return None
    if draw.op is aten.multinomial.default:
        is_single = args[0].dim() in (1, 2) and statically_known_true(args[1] == 1)
        return _one_sample if is_single else None
    return noise.FORMULAS.get(draw.op)


def _split(draw: _Draw, formula: Callable[..., Any]) -> None:
    """Put the nodes of the formula in the place of the op."""
    old, graph = draw.call, draw.call.graph
    operands = [x for x in draw.args if nodes.is_tensor(x)]

    def function(*tensors: Tensor) -> Any:
        given = iter(tensors)
        args = (next(given) if nodes.is_tensor(x) else nodes.values(x) for x in draw.args)
        return formula(operator.call, *args)

    pieces = traced(function, nodes.values(operands), decompositions())
    copies = dict(zip(pieces.find_nodes(op="placeholder"), operands))
    with graph.inserting_before(old):
        results = graph.graph_copy(pieces, copies)
        for piece, new in copies.items():
            if piece.op != "placeholder":
                new.meta = old.meta | {"val": nodes.value(piece)}
    (fill,) = (new for piece, new in copies.items() if is_random(piece.target))
    if draw.saves_state:
        with graph.inserting_before(fill):
            saving = graph.call_function(*draw.wrapped(fill.target, fill.args))
        saving.meta = old.meta | {"val": (nodes.value(old)[0], nodes.value(fill))}
        fill.target, fill.args = operator.getitem, (saving, 1)
        for user in list(old.users):
            if user.args[1] == 0:
                user.update_arg(0, saving)
            else:
                _replace(user, results)
        graph.erase_node(old)
    else:
        fill.target, fill.args = draw.wrapped(fill.target, fill.args)
        _replace(old, results)


def _replace(old: Node, new: Any) -> None:
    if isinstance(new, Node):
        is_noise = is_random(_Draw(new).op) or nodes.is_getitem(new)
        if not is_noise and any(map(nodes.is_view, old.users)):
            new.meta["val"] = nodes.value(old)  # the views were traced for these strides
        old.replace_all_uses_with(new)
    else:
        for user in list(old.users):
            _replace(user, new[user.args[1]])
    old.graph.erase_node(old)


def _read_only_the_shape(draw: _Draw) -> None:
    call, op, graph = draw.call, draw.op, draw.call.graph
    tensors = list(filter(nodes.is_tensor, draw.args))
    is_fill = op in noise.FILLS or op in noise.FILLS.values()
    if is_drawn_ahead(call) or len(tensors) > (is_fill or op.overloadpacket in _LIKES):
        return
    for like in tensors:
        if (x := nodes.value(like)).layout != torch.strided:
            return
        op = noise.FILLS[op] if op in noise.FILLS and _keeps_its_layout(draw) else op
        with graph.inserting_before(call):
            layout = noise.sizes_of(like), noise.sizes_of(like, aten.sym_stride.int)
            options = {"dtype": x.dtype, "device": x.device}
            blank = graph.call_function(torch.empty_strided, layout, options)
        blank.meta |= {"val": x.new_empty_strided(x.shape, x.stride()), _AHEAD: True}
        call.target, call.args = draw.wrapped(op, (blank, *draw.args[1:]))
    call.meta[_AHEAD] = True


def _flip_in_vectors(call: Node) -> None:
    """Eager makes a dropout's mask one element at a time, which costs as much as a product."""
    if call.target is not aten.bernoulli_.float or call.kwargs or not is_drawn_ahead(call):
        return
    mask, p = nodes.value(call), (*call.args, 0.5)[1]
    is_plain = mask.is_cpu and mask.dtype == torch.bool and nodes.memory_order(mask) is not None
    if is_plain and isinstance(p, float) and 0 <= p <= 1:
        with without_modes():
            call.target, call.args = _bernoulli(), (call.args[0], p)


def _bernoulli() -> Any:
    quick = quick_bernoulli()
    return made_by(quick, _bernoulli) if quick else aten.bernoulli_.float
