"""Gives an exported program that draws random numbers a generator: a hidden buffer that it mutates.

The buffer holds a seed and a count of calls, from which each call makes one key. Each draw in the
graph has a number of its own, and each turn of a loop a key of its own, so no two share their bits.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from npucc.capture import nodes
from npucc.capture.control import modules_of
from npucc.capture.keyed_ops import BITS, KEY, NORMAL
from npucc.capture.noise import sizes_of
from npucc.runtime.signature import GENERATOR
from npucc.torch_internals.exported_programs import with_signature

aten = torch.ops.aten

_ARGUMENTS_BEFORE_KEY: dict[Any, int] = {BITS: 2, NORMAL: 1}


def with_generator(program: ExportedProgram) -> ExportedProgram:
    """`program` is fresh from decomposing with `DISTRIBUTIONS`, and its graphs are changed."""
    module, graph = program.graph_module, program.graph
    if not _draws(module):
        return program
    inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
    start = torch.zeros(2, dtype=torch.int64)
    mode = _fake_mode(module)

    at = sum(spec.kind != InputKind.USER_INPUT for spec in inputs)
    state = _placeholder(
        graph, at, "b_npucc_generator", mode.from_tensor(start, static_shapes=True)
    )
    with mode:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            key = _call(graph, KEY, state)
        _hand_out(module, key, itertools.count())
        with graph.inserting_before(graph.output_node()):
            advanced = _call(graph, aten.add.Tensor, state, _call(graph, aten.arange.default, 2))
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((advanced, *results),)
    module.recompile()

    buffer = InputSpec(InputKind.BUFFER, TensorArgument(state.name), GENERATOR, persistent=True)
    update = OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(advanced.name), GENERATOR)
    signature = ExportGraphSignature([*inputs[:at], buffer, *inputs[at:]], [update, *outputs])
    return with_signature(program, signature, {**program.state_dict, GENERATOR: start})


def _draws(module: GraphModule) -> bool:
    """Whether it, or a branch or a loop in it, has a draw that lacks its key."""
    return any(_lacks_a_key(node) for part in modules_of(module) for node in part.graph.nodes)


def _lacks_a_key(node: Node) -> bool:
    before = _ARGUMENTS_BEFORE_KEY.get(node.target)
    return before is not None and not any(node.args[before : before + 1])


def _hand_out(module: GraphModule, key: Node, numbers: Iterator[int]) -> None:
    for node in list(module.graph.nodes):
        if _lacks_a_key(node):
            node.args = (*node.args[: _ARGUMENTS_BEFORE_KEY[node.target]], key, next(numbers))
        elif node.target in _KEY_PASSERS:
            names = (x.target for x in node.all_input_nodes if x.op == "get_attr")
            if any(map(_draws, bodies := [getattr(module, str(name)) for name in names])):
                with module.graph.inserting_before(node):
                    _KEY_PASSERS[node.target](node, bodies, key, numbers)
    module.recompile()


def _to_branches(node: Any, bodies: list[GraphModule], key: Node, numbers: Iterator[int]) -> None:
    operands = node.args[3]
    node.update_arg(3, (*operands, key))
    for body in bodies:
        _pass_in(body, len(operands), key, numbers)


def _to_turns(node: Any, bodies: list[GraphModule], key: Node, numbers: Iterator[int]) -> None:
    """The loop carries a key, and each turn draws the next."""
    (test, body), carried = bodies, node.args[2]
    node.update_arg(2, (*carried, _new_keys(key, numbers)))
    node.meta["val"] = (*nodes.value(node), nodes.value(key).clone())
    _pass_in(test, len(carried), key, numbers)
    turns_key = _pass_in(body, len(carried), key, numbers)
    output: Any = body.graph.output_node()
    with body.graph.inserting_before(output):
        output.args = ((*output.args[0], _new_keys(turns_key, numbers)),)
    body.recompile()


def _to_rows(node: Any, bodies: list[GraphModule], key: Node, numbers: Iterator[int]) -> None:
    """The tensors whose rows the body takes gain one, with a key in each row."""
    *_, xs, _ = node.args
    position = sum(map(len, node.args[1:-1]))
    keys = _new_keys(key, numbers, sizes_of(xs[0])[0])
    node.update_arg(len(node.args) - 2, [*xs, keys])
    _pass_in(bodies[0], position, key, numbers)


_KEY_PASSERS = {
    torch.ops.higher_order.cond: _to_branches,
    torch.ops.higher_order.while_loop: _to_turns,
    torch.ops.higher_order.scan: _to_rows,
    torch.ops.higher_order.map_impl: _to_rows,
}


def _pass_in(part: GraphModule, position: int, key: Node, numbers: Iterator[int]) -> Node:
    inner = _placeholder(part.graph, position, "npucc_key", nodes.value(key).clone())
    _hand_out(part, inner, numbers)
    return inner


def _new_keys(key: Node, numbers: Iterator[int], *shape: Node | int) -> Node:
    return _call(key.graph, BITS, [*shape, 2], torch.int32, key, next(numbers))


def _placeholder(graph: Graph, position: int, name: str, value: torch.Tensor) -> Node:
    with graph.inserting_before(list(graph.nodes)[position]):
        node = graph.placeholder(name)
    node.meta["val"] = value
    return node


def _call(graph: Graph, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    node.meta["val"] = op(*nodes.values(args))
    return node


def _fake_mode(module: GraphModule) -> Any:
    fakes: Any = (x for node in module.graph.nodes for x in nodes.tensors(node))
    return next(fakes).fake_mode
