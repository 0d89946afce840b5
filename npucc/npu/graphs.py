"""`torch.compile` on npu tensors: the graph is compiled as if they were their hosts."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from npucc.npu import generators
from npucc.npu.memory import CPU, HostCall, host_alias, is_npu
from npucc.torch_internals import repeated_draws
from npucc.torch_internals.device_storage import fake_on, is_fake
from npucc.torch_internals.operators import is_random

_REPEATED_DRAWS: dict[Any, Callable[..., Any]] = {
    repeated_draws.run_and_save_rng_state: generators.draw_and_save_state,
    repeated_draws.run_with_rng_state: generators.draw_again,
}


def compile_on_host(
    module: GraphModule, compile_hosted: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """Compile a functional aten graph that may mix npu and CPU tensors, and returns a sequence."""
    results: Any = module.graph.output_node().args[0]
    on_device = [isinstance(node, Node) and is_npu(node.meta.get("val")) for node in results]
    function = compile_hosted(_hosted(module))

    def run(*inputs: Any) -> list[Any]:
        call = HostCall()
        outputs = call.run(function, *inputs)
        return [call.to_device(x) if moves else x for x, moves in zip(outputs, on_device)]

    return run


def _hosted(module: GraphModule) -> GraphModule:
    graph, attributes = Graph(), {}
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        _draw_from_device(node)
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_host)
        if "val" in node.meta:
            node.meta["val"] = map_aggregate(node.meta["val"], _on_host)
        if node.op == "get_attr":
            attributes[node.target] = _on_host(operator.attrgetter(node.target)(module))
    return GraphModule(attributes, graph)


def _draw_from_device(node: Node) -> None:
    """On the host a random op would forget whose generator it draws from."""
    is_draw = is_random(node.target)
    if not (is_draw or node.target in _REPEATED_DRAWS):
        return
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    device = node.kwargs.get("device")
    if is_npu(device) if device else any(map(is_npu, operands)):
        op: Any = node.target
        node.target = generators.drawing(op) if is_draw else _REPEATED_DRAWS[op]


def _on_host(value: Any) -> Any:
    if not is_npu(value):
        return value
    if is_fake(value):
        return fake_on(CPU, value)
    return CPU if isinstance(value, torch.device) else host_alias(value)
