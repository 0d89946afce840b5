"""Import a functional aten graph into the torch dialect.

torch-mlir's importer makes the ops. This adds what its types leave out, so that `torch-to-npu`
needs no torch: strides, symbolic shapes, FX names, and the module and source line of each op.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter

from npucc.capture import nodes
from npucc.capture.arguments import arguments_of
from npucc.capture.sizes import SizeSource, SizeTable
from npucc.capture.support import DTYPES, describe, obstacle, tensor_obstacle
from npucc.dialects.attributes import Spelling, write_origins, write_sizes, write_writes
from npucc.dialects.context import context
from npucc.dialects.index import Index
from npucc.dialects.stage import Origin
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.dialects.torch_extras import NAMES, SIZE_OP, TYPE, TYPES, VALUE
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.overlap import may_repeat
from npucc.torch_internals.node_importer import NodeImporter
from npucc.torch_internals.schemas import result_count
from npucc.torch_internals.size_expressions import has_dynamic_layout, symbolic_sqrt

aten = torch.ops.aten

# A float made from dynamic sizes, such as `1 / math.sqrt(length)`, is a tensor of rank 0.
_FLOAT_OPS: dict[Any, tuple[Any, ...]] = {
    operator.add: ("aten.add.Tensor", 1),
    operator.sub: ("aten.sub.Tensor", 1),
    operator.mul: ("aten.mul.Tensor",),
    operator.truediv: ("aten.div.Tensor",),
    operator.pow: ("aten.pow.Tensor_Tensor",),
    operator.neg: ("aten.neg",),
    math.sqrt: ("aten.sqrt",),
    symbolic_sqrt: ("aten.sqrt",),
    torch.sym_float: ("aten.clone",),
    torch.sym_max: ("aten.maximum",),
    torch.sym_min: ("aten.minimum",),
}


@dataclass(frozen=True)
class Captured:
    """`@main` takes the graph's tensor placeholders and returns its tensor outputs, in order."""

    module: ir.Module
    sizes: tuple[SizeSource, ...]
    free_symbols: tuple[sympy.Symbol, ...]
    expression: Callable[[Any], str]
    """Python text for a symbolic number, over the free sizes s0, s1..."""


Result = tuple[Node, Node | None]
"""A tensor to return, and the placeholder whose new value it is, if any."""


def capture(graph: Graph, target: Target, results: Sequence[Result] | None = None) -> Captured:
    """Import a graph, or raise an error that lists every op that cannot become a kernel."""
    found = ((node, _obstacle(node, target)) for node in graph.nodes)
    if obstacles := [(node, reason) for node, reason in found if reason]:
        raise UnsupportedError(f"npucc cannot compile these ops:\n{describe(obstacles)}")
    return import_graph(graph, results)


def import_graph(graph: Graph, results: Sequence[Result] | None = None) -> Captured:
    """Import a graph whose ops are known to have lowerings. `results` default to its own."""
    if results is None:
        returned: Any = graph.output_node().args[0]
        results = [(node, None) for node in returned if nodes.is_tensor(node)]
    sizes = SizeTable(graph)
    with context() as current:
        importer = FxImporter(context=current)
        _Importer(importer, graph, sizes).run(results)
        write_sizes(importer.module.operation, sizes.sizes)
    return Captured(importer.module, tuple(sizes.sources), sizes.free_symbols, sizes.expression)


def float_dtype(graph: Graph) -> torch.dtype:
    """The type for Python floats that vary: float32, unless the graph already uses float64."""
    found = (tensor.dtype for node in graph.nodes for tensor in nodes.tensors(node))
    return torch.float64 if torch.float64 in found else torch.float32


def _obstacle(node: Node, target: Target) -> str | None:
    if node.op == "placeholder" and nodes.is_tensor(node):
        return tensor_obstacle(nodes.value(node), target)
    if node.op != "call_function" or nodes.is_getitem(node) or _is_ignored(node):
        return None
    return None if node.target in _FLOAT_OPS else obstacle(node, target)


def _is_ignored(node: Node) -> bool:
    """Integers are imported where they are used, and a call checks what is asserted of sizes."""
    if node.target in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
        return True
    return nodes.is_derived_number(node) and not isinstance(nodes.value(node), torch.SymFloat)


def _overlaps(tensor: torch.Tensor, sizes: SizeTable) -> bool:
    """Whether two elements may share an address, so that a kernel cannot write the tensor."""
    steps = [sizes.stride(step).hint for step in tensor.stride()]
    extents = [sizes.index(extent).hint for extent in tensor.shape]
    return may_repeat(extents, steps)


class _Importer(NodeImporter):
    def __init__(self, importer: FxImporter, graph: Graph, sizes: SizeTable) -> None:
        self._graph, self._sizes = graph, sizes
        self._spelling = Spelling(sizes.sizes)
        self._constants: dict[Any, ir.Value] = {}
        super().__init__(importer)

    def run(self, results: Sequence[Result]) -> None:
        inputs = list(filter(nodes.is_operand, self._graph.find_nodes(op="placeholder")))
        outputs = [value for value, _ in results]
        writes = {n: old for n, (new, old) in enumerate(results) if old and self._fits(new, old)}
        types = [[self._type(nodes.value(node)) for node in each] for each in (inputs, outputs)]
        attributes = {
            "sym_name": ir.StringAttr.get("main"),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
            "arg_attrs": self._layouts(inputs, fresh=False),
            "res_attrs": self._layouts(
                [writes.get(*pair) for pair in enumerate(outputs)], fresh=True
            ),
        }
        with ir.InsertionPoint(self.fx_importer.module.body):
            function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        numbers = {node: number for number, node in enumerate(inputs)}
        write_writes(function, ((output, numbers[old]) for output, old in writes.items()))
        block = function.regions[0].blocks.append(*types[0])
        for node, argument in zip(inputs, block.arguments):
            self.bind_node_value(node, argument)
        with ir.InsertionPoint(block):
            for node in self._graph.nodes:
                if node.op == "call_function" and not _is_ignored(node):
                    self._import_call(node)
            ir.Operation.create("func.return", operands=list(map(self.resolve_node_value, outputs)))

    def _fits(self, new: Node, old: Node) -> bool:
        """Whether kernels can write one where the other lies."""
        values = list(map(nodes.value, (new, old)))
        types = [(x.dtype, tuple(map(self._sizes.index, x.shape))) for x in values]
        return types[0] == types[1] and not _overlaps(values[1], self._sizes)

    def _import_call(self, node: Node) -> None:
        if nodes.is_getitem(node):
            return self.import_getitem(node)
        target: Any = node.target
        value, location = nodes.value(node), ir.Location.current
        if target in _FLOAT_OPS:
            name, *extra = _FLOAT_OPS[target]
            arguments, as_declared = [(each, None) for each in (*node.args, *extra)], False
        else:
            name, arguments = nodes.lowering_name(target), arguments_of(node)
            as_declared = target is not aten.as_strided.default
        operands = [self._import_argument(location, *argument) for argument in arguments]
        many = isinstance(value, list | tuple)
        results = list(value) if many else [value]
        is_list = many and result_count(target) == 1
        types = [ir.Type.parse("!torch.list<vtensor>")] if is_list else map(self._type, results)
        attributes = {NAMES: self._names(node, len(results) if many else None)}
        if any(map(has_dynamic_layout, nodes.tensors(node))):
            shapes = [self._builtin_type(each, None) for each in results]
            attributes[TYPES] = ir.ArrayAttr.get(shapes)
        origin = Origin(name, nodes.module_path(node), *nodes.source_line(node) or ())
        with write_origins([origin]):
            op = self._create(f"torch.{name}", list(types), operands, attributes, as_declared)
        for position, result in enumerate(op.results):
            self.bind_node_value(node, result, position)
        if many and not is_list:
            self.note_several_results(node)

    def _create(
        self, name: str, types: list, operands: list, attributes: dict, as_declared: bool = False
    ) -> ir.Operation:
        if not (as_declared and ir.Context.current.is_registered_operation(name)):
            name, attributes["name"] = "torch.operator", ir.StringAttr.get(name)
        return ir.Operation.create(name, types, operands, attributes)

    def _import_argument(
        self, location: ir.Location, argument: Any, expected: Any = None
    ) -> ir.Value:
        if isinstance(expected, torch.OptionalType):
            expected = expected.getElementType()
        if isinstance(argument, list | tuple):
            return self._import_list(location, argument, expected.getElementType())
        value = nodes.value(argument) if isinstance(argument, Node) else argument
        if isinstance(value, torch.Tensor):
            return self.resolve_node_value(argument)
        wants_tensor = isinstance(expected, torch.TensorType) and value is not None
        if isinstance(value, torch.SymFloat):
            tensor = self.resolve_node_value(argument)
            if wants_tensor or expected is None:
                return tensor
            type_ = self.types.torch_float_type
            return ir.Operation.create("torch.aten.Float.Tensor", [type_], [tensor]).result
        number = self._import_constant(value)
        if not wants_tensor:
            return self.converted(number, expected)
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        type_ = self.types.get_vtensor_type((), torch.bool if isinstance(value, bool) else dtype)
        return ir.Operation.create("torch.prim.NumToTensor.Scalar", [type_], [number]).result

    def _import_list(self, location: ir.Location, items: Sequence[Any], expected: Any) -> ir.Value:
        kinds = {"Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>"}
        type_ = ir.Type.parse(f"!torch.list<{kinds.get(str(expected), str(expected))}>")
        operands = [self._import_argument(location, item, expected) for item in items]
        return ir.Operation.create("torch.prim.ListConstruct", [type_], operands).result

    def _import_constant(self, value: Any) -> ir.Value:
        if isinstance(value, torch.SymInt):
            index = self._sizes.index(value)
            value = index if index.constant is None else index.constant
        if (key := (type(value), repr(value))) not in self._constants:
            if isinstance(value, Index):
                attributes = {VALUE: self._spell().write_indices((value,))}
                op = self._create(SIZE_OP, [self.types.torch_int_type], [], attributes)
                self._constants[key] = op.result
            else:
                self._constants[key] = self.import_literal(value)
        return self._constants[key]

    def _names(self, node: Node, count: int | None) -> ir.Attribute:
        names = [node.name] if count is None else [""] * count
        for user in node.users if count is not None else ():
            names[user.args[1]] = user.name  # type: ignore[index]
        return ir.ArrayAttr.get([ir.StringAttr.get(name) for name in names])

    @functools.cached_property
    def _float(self) -> torch.Tensor:
        return torch.empty((), dtype=float_dtype(self._graph), device="meta")

    def _type(self, value: Any) -> ir.Type:
        if value is None:
            return self.types.torch_none_type
        tensor = value if isinstance(value, torch.Tensor) else self._float
        return self.types.get_vtensor_type(tensor.shape, tensor.dtype)

    def _layouts(self, values: Sequence[Node], fresh: bool) -> ir.Attribute:
        def layout(node: Node) -> ir.Attribute:
            if not nodes.is_tensor(node):
                return ir.DictAttr.get()
            tensor = nodes.value(node)
            strides = node.meta.get(nodes.STRIDES, tensor.stride())
            if fresh and _overlaps(tensor, self._sizes):
                strides = None
            return ir.DictAttr.get({TYPE: self._builtin_type(tensor, strides)})

        return ir.ArrayAttr.get(list(map(layout, values)))

    def _builtin_type(self, value: Any, strides: Sequence[Any] | None) -> ir.Attribute:
        value = value if isinstance(value, torch.Tensor) else self._float
        shape = tuple(map(self._sizes.index, value.shape))
        layout = None if strides is None else tuple(map(self._sizes.stride, strides))
        return ir.TypeAttr.get(self._spell().write_type(Tensor(shape, DTYPES[value.dtype], layout)))

    def _spell(self) -> Spelling:
        self._spelling.sizes = tuple(self._sizes.sizes)  # the table grows as it meets expressions
        return self._spelling
