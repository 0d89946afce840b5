"""Split an aten graph into regions that become kernels and nodes that run on the host.

Views and symbolic numbers belong to neither side. They cost nothing, so each side that needs one
makes its own: a view of an input that is returned never touches a kernel, and keeps its aliasing.
"""

from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.capture.support import obstacle
from npucc.dialects.dtypes import DType
from npucc.dialects.targets import Target
from npucc.dynamo.custom_ops import require_fresh
from npucc.dynamo.draws import is_drawn_ahead
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE, OpOverload, writes_an_operand
from npucc.torch_internals.symbols import free_symbols, statically_known_true

aten = torch.ops.aten

# Host nodes that compute no tensor, and so are nothing to warn about.
_BOOKKEEPING = {
    aten._assert_async.default,
    ASSERT_WITH_MESSAGE,
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten._local_scalar_dense.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    require_fresh,
}


@dataclass(eq=False)
class Region:
    """Nodes that compile together, and those of them that are read from outside."""

    members: list[Node] = field(default_factory=list)
    results: dict[Node, None] = field(default_factory=dict)


class Partition:
    """The steps that run a graph, in order. Takes time linear in the size of the graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.steps: list[Node | Region] = []
        self.fallbacks: list[tuple[Node, str]] = []
        self.bases: dict[Node, Node] = {}  # for each view, the tensor that owns its memory
        self._target = target
        self._homes: dict[Node, Region] = {}
        self._open = Region()
        if DType.F64 in target.refused_dtypes:
            _narrow_python_floats(graph)
        for node in graph.nodes:
            self._place(node)

    def _place(self, node: Node) -> None:
        if node.op != "call_function":
            self._run_on_host(node)
        elif is_write(node):
            self._run_on_host(node, after_all_reads=True)
        elif nodes.is_derived_number(node):
            pass
        elif nodes.is_getitem(node):
            self._place_getitem(node)
        elif self._addresses_an_inputs_storage(node) or _is_view_of_a_new_size(node):
            self._run_on_host(node)
        elif reason := obstacle(node, self._target):
            is_free = nodes.is_view(node) or node.target in _BOOKKEEPING or is_drawn_ahead(node)
            if not is_free and not _is_python_float(node):
                self.fallbacks.append((node, reason))
            self._run_on_host(node)
        elif nodes.is_view(node) and not self._is_reshaped_result(node):
            self.bases[node] = self._base(nodes.parent(node))
        else:
            self._join(node, self._open)

    def _place_getitem(self, node: Node) -> None:
        results = nodes.parent(node)
        if results in self.bases:
            self.bases[node] = self.bases[results]
        elif results in self._homes:
            home = self._homes[node] = self._homes[results]
            home.members.append(node)
            if nodes.is_number(node):  # such as a loop's counter, which is a size to what follows
                home.results[node] = None
                if home is self._open:
                    self._close()
        else:
            self.steps.append(node)

    def _join(self, node: Node, region: Region) -> None:
        self._export_operands(node, reader=region)
        region.members.append(node)
        self._homes[node] = region

    def _run_on_host(self, node: Node, after_all_reads: bool = False) -> None:
        """Host nodes keep their order, and go ahead of the open region unless they read it."""
        self._export_operands(node, reader=None)
        if self._open.results or (after_all_reads and self._open.members):
            self._close()
        self.steps.append(node)

    def _close(self) -> None:
        self.steps.append(self._open)
        self._open = Region()

    def _export_operands(self, node: Node, reader: Region | None) -> None:
        for base in map(self._base, node.all_input_nodes):
            home = self._homes.get(base)
            if home is not None and home is not reader:
                home.results[base] = None

    def _base(self, node: Node) -> Node:
        return self.bases.get(node, node)

    def _addresses_an_inputs_storage(self, node: Node) -> bool:
        """No guard covers an input's storage offset, so only the host can count from its start."""
        if node.target is not aten.as_strided.default:
            return False
        offset = node.args[3] if len(node.args) > 3 else node.kwargs.get("storage_offset")
        return offset is not None and self._base(nodes.parent(node)).op == "placeholder"

    def _is_reshaped_result(self, view: Node) -> bool:
        """Whether a kernel can write the view directly, since nothing else sees its memory."""
        source = nodes.parent(view)
        if self._homes.get(source) is not self._open or not nodes.is_tensor(view):
            return False
        before, after = nodes.value(source), nodes.value(view)
        return (
            sum(not nodes.is_number(user) for user in source.users) == 1
            and nodes.memory_order(after) is not None
            and statically_known_true(after.numel() == before.numel())
            and statically_known_true(after.storage_offset() == 0)
        )


def is_write(node: Node) -> bool:
    """Whether the node changes an input of a graph that is otherwise functional."""
    op = node.target
    is_in_place = isinstance(op, OpOverload) and writes_an_operand(op)
    return is_in_place and getattr(node.args[0], "op", None) == "placeholder"


def is_rebinding(node: Node) -> bool:
    """Whether the node gives an input another storage, as `x.data = y` does."""
    return is_write(node) and node.target is not aten.copy_.default


def _is_view_of_a_new_size(node: Node) -> bool:
    """As of `x[:n.item()]`. Kernels learn that size from the host's view."""
    if not (new := node.meta.get("unbacked_bindings")) or not nodes.is_view(node):
        return False
    return not free_symbols([x.shape for x in nodes.tensors(node)]).isdisjoint(new)


def _is_python_float(node: Node) -> bool:
    """Dynamo passes a float that varies as a float64 tensor of rank 0, and computes on it."""
    found = [tensor for each in (node, *node.all_input_nodes) for tensor in nodes.tensors(each)]
    return all(t.dim() == 0 for t in found) and any(t.dtype == torch.float64 for t in found)


def _narrow_python_floats(graph: Graph) -> None:
    """Have the host round each such float before an op uses it beside tensors of other types."""
    for node in list(graph.nodes):
        wide = [tensor for tensor in nodes.tensors(node) if tensor.dtype == torch.float64]
        if wide or node.op != "call_function" or _is_python_float(node):
            continue
        for source in filter(nodes.is_tensor, node.all_input_nodes):
            if (number := nodes.value(source)).dtype == torch.float64 and number.dim() == 0:
                with graph.inserting_before(node):
                    narrow = graph.call_function(
                        aten._to_copy.default, (source,), {"dtype": torch.float32}
                    )
                narrow.meta["val"] = number.float()
                node.replace_input_with(source, narrow)
