"""`torch.compile` on npu tensors: the graph is compiled as if they were their hosts."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map

from npucc.npu.memory import CPU, HostCall, host_alias, is_npu


def compile_on_host(
    module: GraphModule, compile_graph: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """Compile a functional aten graph that may mix npu and CPU tensors, and returns a sequence."""
    results: Any = module.graph.output_node().args[0]
    on_device = [isinstance(node, Node) and is_npu(node.meta.get("val")) for node in results]
    function = compile_graph(_hosted(module))

    def run(*inputs: Any) -> list[Any]:
        call = HostCall()
        outputs = call.run(function, *inputs)
        return [call.to_device(x) if moves else x for x, moves in zip(outputs, on_device)]

    return run


def _hosted(module: GraphModule) -> GraphModule:
    graph, attributes = Graph(), {}
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _on_host)
        if "val" in node.meta:
            node.meta["val"] = tree_map(_on_host, node.meta["val"])
        if node.op == "get_attr":
            attributes[node.target] = _on_host(operator.attrgetter(node.target)(module))
    return GraphModule(attributes, graph)


def _on_host(value: Any) -> Any:
    if not is_npu(value):
        return value
    if isinstance(value, FakeTensor):
        twin: Any = value.detach()
        twin.fake_device = CPU
        return twin
    return CPU if isinstance(value, torch.device) else host_alias(value)
