"""Import a functional aten graph into the torch dialect.

torch-mlir's importer makes the ops. This adds what its types leave out, so that `torch-to-npu`
needs no torch: strides, symbolic shapes, FX names, and the module and source line of each op.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter

from npucc.capture import control, nodes, numbers
from npucc.capture.arguments import arguments_of
from npucc.capture.captured import Captured
from npucc.capture.sizes import SizeTable
from npucc.capture.support import DTYPES, describe, import_obstacle, is_ignored
from npucc.dialects.attributes import Spelling, write_origins, write_sizes, write_writes
from npucc.dialects.context import context
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.stage import Origin
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.dialects.torch_extras import ASSERTION, NAMES, SIZE_OP, TYPE, TYPES, VALUE
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.overlap import may_repeat
from npucc.torch_internals.node_importer import NodeImporter
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE
from npucc.torch_internals.schemas import result_count
from npucc.torch_internals.size_expressions import has_dynamic_layout
from npucc.torch_internals.symbols import has_free_unbacked_symbols

aten = torch.ops.aten

_RETURNS_DATA = "a Python number that depends on data is returned; make it a tensor with torch.full"


Result = tuple[Node, Node | None]
"""A tensor to return, and the placeholder whose new value it is, if any."""


def capture(graph: Graph, target: Target, results: Sequence[Result] | None = None) -> Captured:
    """Import a graph, or raise an error that lists every op that cannot become a kernel."""
    data = numbers.data_symbols(graph.nodes)
    found = [(node, import_obstacle(node, target, data)) for node in graph.nodes]
    returned = (x for x in graph.output_node().all_input_nodes if numbers.is_data(x, data))
    found += [(node, _RETURNS_DATA) for node in returned]
    if obstacles := [(node, reason) for node, reason in found if reason]:
        raise UnsupportedError(f"npucc cannot compile these ops:\n{describe(obstacles)}")
    return _imported(graph, target, results, data)


def import_graph(graph: Graph, target: Target, results: Sequence[Result] | None = None) -> Captured:
    """Import a graph whose ops are known to have lowerings. `results` default to its own."""
    return _imported(graph, target, results, numbers.data_symbols(graph.nodes))


def _imported(
    graph: Graph, target: Target, results: Sequence[Result] | None, data: numbers.DataSymbols
) -> Captured:
    """What is asserted of numbers that are data follows the results: only those are computed."""
    if results is None:
        returned: Any = graph.output_node().args[0]
        results = [(node, None) for node in returned if nodes.is_tensor(node)]
    sizes, floats = SizeTable(graph, data), _float_dtype(graph, target, data)
    assertions = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    results = [*results, *((node, None) for node in assertions if not is_ignored(node, sizes.data))]
    with context() as current:
        importer = FxImporter(context=current)
        _Importer(importer, graph, sizes, floats).run(results)
        write_sizes(importer.module.operation, sizes.sizes)
    sources = tuple(sizes.sources)
    return Captured(importer.module, sources, sizes.free_symbols, sizes.expression, floats)


def _float_dtype(graph: Graph, target: Target, data: numbers.DataSymbols) -> torch.dtype:
    """The type that holds Python floats that vary. Those that meet data need Python's own."""
    if data and DType.F64 not in target.refused_dtypes:
        on_data = (node for node in control.all_nodes(graph) if numbers.is_data(node, data))
        terms = (x for node in on_data for x in nodes.leaves(nodes.values((node, node.args))))
        if any(isinstance(each, float | torch.SymFloat) for each in terms):
            return torch.float64
    return _operand_dtype(graph)


def _operand_dtype(graph: Graph) -> torch.dtype:
    """The type in which ops on tensors take them: float32, unless the graph uses float64."""
    found = (tensor.dtype for node in control.all_nodes(graph) for tensor in nodes.tensors(node))
    return torch.float64 if torch.float64 in found else torch.float32


def _overlaps(tensor: torch.Tensor, sizes: SizeTable) -> bool:
    """Whether two elements may share an address, so that a kernel cannot write the tensor."""
    steps = [sizes.stride(step).hint for step in tensor.stride()]
    extents = [sizes.index(extent).hint for extent in tensor.shape]
    return may_repeat(extents, steps)


def _value(node: Node) -> Any:
    """An assertion gives its condition."""
    is_assertion = node.target in (ASSERT_WITH_MESSAGE, aten._assert_scalar.default)
    return True if is_assertion else nodes.value(node)


def _list(kind: str, items: Iterable[ir.Value]) -> ir.Value:
    type_ = ir.Type.parse(f"!torch.list<{kind}>")
    return ir.Operation.create("torch.prim.ListConstruct", [type_], list(items)).result


class _Importer(NodeImporter):
    def __init__(
        self, importer: FxImporter, graph: Graph, sizes: SizeTable, floats: torch.dtype
    ) -> None:
        self._graph, self._sizes, self._float = graph, sizes, floats
        self._spelling = Spelling(sizes.sizes)
        self._constants: dict[Any, ir.Value] = {}
        super().__init__(importer)

    def run(self, results: Sequence[Result]) -> None:
        inputs = list(filter(nodes.is_operand, self._graph.find_nodes(op="placeholder")))
        outputs = [value for value, _ in results]
        writes = {n: old for n, (new, old) in enumerate(results) if old and self._fits(new, old)}
        types = [[self._type(_value(node)) for node in each] for each in (inputs, outputs)]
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
            self._import_nodes(self._graph)
            ir.Operation.create("func.return", operands=list(map(self.resolve_node_value, outputs)))

    def _fits(self, new: Node, old: Node) -> bool:
        """Whether kernels can write one where the other lies."""
        values = list(map(nodes.value, (new, old)))
        types = [(x.dtype, tuple(map(self._sizes.index, x.shape))) for x in values]
        return types[0] == types[1] and not _overlaps(values[1], self._sizes)

    def _import_nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            is_assertion = node.target is aten._assert_scalar.default
            is_about_sizes = is_assertion and not numbers.is_data(node.args[0], self._sizes.data)
            is_conditional = is_about_sizes and graph is not self._graph
            if node.op != "call_function":
                continue
            if nodes.is_getitem(node):
                self.import_getitem(node)
            elif is_conditional or not is_ignored(node, self._sizes.data):
                self._import_call(node)

    def _import_call(self, node: Node) -> None:
        target: Any = node.target
        value, location = _value(node), ir.Location.current
        name, operands, as_declared = self._operation(node, location)
        many = isinstance(value, list | tuple)
        results = list(value) if many else [value]
        bodies = control.call_of(node).bodies if control.is_control(node) else ()
        is_list = many and not bodies and result_count(target) == 1
        types = [ir.Type.parse("!torch.list<vtensor>")] if is_list else map(self._type, results)
        attributes = {}
        if node.graph is self._graph:  # a body has names of its own, which may be the same
            attributes[NAMES] = self._names(node, len(results) if many else None)
        if any(map(has_dynamic_layout, nodes.tensors(node))):
            shapes = [self._builtin_type(each, None) for each in results]
            attributes[TYPES] = ir.ArrayAttr.get(shapes)
        origin = Origin(name, nodes.module_path(node), *nodes.source_line(node) or ())
        with write_origins([origin]):
            op = self._create(name, list(types), operands, attributes, as_declared, len(bodies))
        for region, body in zip(op.regions, bodies):
            self._import_body(region, body, control.call_of(node))
        for position, result in enumerate(op.results):
            self.bind_node_value(node, result, position)
        if many and not is_list:
            self.note_several_results(node)

    def _operation(self, node: Node, location: ir.Location) -> tuple[str, list[ir.Value], bool]:
        """Its name, its operands, and whether those are as the torch dialect declares them."""
        target: Any = node.target
        if control.is_control(node):
            groups = (map(self._as_tensor, each) for each in control.call_of(node).operands)
            return f"higher_order.{target.name()}", [_list("vtensor", x) for x in groups], False
        if target is ASSERT_WITH_MESSAGE or target is aten._assert_scalar.default:
            message, token = map(self._import_constant, (node.args[1], None))
            return ASSERTION, [self._as_tensor(node.args[0]), message, token], False
        if target not in numbers.DATA_OPS:
            arguments = arguments_of(node)
            operands = [self._import_argument(location, *argument) for argument in arguments]
            is_special = target is aten.as_strided.default or numbers.has_unknown_bounds(node)
            return nodes.lowering_name(target), operands, not is_special
        name, *extra = numbers.DATA_OPS[target]
        rest, terms = list(map(self._import_constant, extra)), nodes.leaves(node.args)
        if not numbers.is_data(node, self._sizes.data):
            return name, [*(self._import_argument(location, x) for x in terms), *rest], False
        operands = list(map(self._as_tensor, terms))
        divides = target in (operator.truediv, operator.floordiv, operator.mod)
        if divides and isinstance(nodes.value(node), torch.SymFloat):
            operands[1] = self._divisor(operands[1])
        while target is torch.sym_sum and len(operands) > 2:
            types = [self._type(nodes.value(node))]
            operands[:2] = self._create(name, types, [*operands[:2], *rest], {}).results
        return name, [*operands, *rest], False

    def _divisor(self, number: ir.Value) -> ir.Value:
        """Python raises for zero, where a tensor's division gives infinity or NaN."""
        truth, one = [self._type(True)], self._as_tensor(1)
        holds = self._create("aten.ne.Tensor", truth, [number, self._as_tensor(0)], {}).result
        message, token = map(self._import_constant, ("ZeroDivisionError", None))
        holds = self._create(ASSERTION, truth, [holds, message, token], {}).result
        return self._create("aten.where.self", [number.type], [holds, number, one], {}).result

    def _import_body(self, region: ir.Region, body: Graph, call: control.ControlCall) -> None:
        inputs = body.find_nodes(op="placeholder")
        block = region.blocks.append(*(self._type(nodes.value(x)) for x in inputs[: call.passed]))
        outside = dict(self._constants)
        with ir.InsertionPoint(block):
            closed = [self._as_tensor(x) if self._is_held(x) else None for x in call.closes_over]
            for node, value in zip(inputs, (*block.arguments, *closed), strict=True):
                if value is not None:
                    self.bind_node_value(node, value)
            self._import_nodes(body)
            results = map(self._as_tensor, nodes.leaves(body.output_node().args[0]))
            ir.Operation.create("torch.operator_terminator", operands=list(results))
        self.forget(body)  # another op may have the same one
        self._constants = outside

    def _is_held(self, argument: Any) -> bool:
        """Whether it is a tensor, or a number that one holds."""
        is_node = isinstance(argument, Node)
        return is_node and (
            nodes.is_operand(argument) or numbers.is_data(argument, self._sizes.data)
        )

    def _as_tensor(self, argument: Any) -> ir.Value:
        if self._is_held(argument):
            return self.resolve_node_value(argument)
        value = nodes.values(argument)
        types, number = [self._type(value)], self._import_constant(value)
        return self._create("aten.scalar_tensor", types, [number], {}).result

    def _create(
        self,
        name: str,
        types: list,
        operands: list,
        attributes: dict,
        as_declared: bool = False,
        regions: int = 0,
    ) -> ir.Operation:
        name = name if name == SIZE_OP else f"torch.{name}"
        if not (as_declared and ir.Context.current.is_registered_operation(name)):
            name, attributes["name"] = "torch.operator", ir.StringAttr.get(name)
        return ir.Operation.create(name, types, operands, attributes, regions=regions)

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
        if self._is_held(argument):
            tensor = self.resolve_node_value(argument)
            is_float_operand = isinstance(value, torch.SymFloat) and expected is not None
            if is_float_operand and self._float != self._float_operand:
                types = [self.types.get_vtensor_type((), self._float_operand)]
                tensor = self._create("aten.clone", types, [tensor], {}).result
            if wants_tensor or expected is None:
                return tensor
            kind = "Float" if isinstance(value, torch.SymFloat) else "Int"
            type_ = ir.Type.parse(f"!torch.{kind.lower()}")
            return ir.Operation.create(f"torch.aten.{kind}.Tensor", [type_], [tensor]).result
        if wants_tensor and isinstance(value, torch.SymInt) and has_free_unbacked_symbols(value):
            return self._as_tensor(argument)
        number = self._import_constant(value)
        if not wants_tensor:
            return self.converted(number, expected)
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        type_ = self.types.get_vtensor_type((), torch.bool if isinstance(value, bool) else dtype)
        return ir.Operation.create("torch.prim.NumToTensor.Scalar", [type_], [number]).result

    def _import_list(self, location: ir.Location, items: Sequence[Any], expected: Any) -> ir.Value:
        kinds = {"Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>"}
        operands = (self._import_argument(location, item, expected) for item in items)
        return _list(kinds.get(str(expected), str(expected)), operands)

    def _import_constant(self, value: Any) -> ir.Value:
        if isinstance(value, torch.SymInt | torch.SymBool):
            sizes = self._sizes
            index = sizes.truth(value) if isinstance(value, torch.SymBool) else sizes.index(value)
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
    def _float_operand(self) -> torch.dtype:
        return _operand_dtype(self._graph)

    def _holder(self, value: Any) -> tuple[Sequence[Any], torch.dtype]:
        """The shape and dtype of a tensor, or of the one that holds a number."""
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        if isinstance(value, bool | torch.SymBool):
            return (), torch.bool
        return (), torch.int64 if isinstance(value, int | torch.SymInt) else self._float

    def _type(self, value: Any) -> ir.Type:
        if value is None:
            return self.types.torch_none_type
        return self.types.get_vtensor_type(*self._holder(value))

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
        extents, dtype = self._holder(value)
        shape = tuple(map(self._sizes.index, extents))
        layout = None if strides is None else tuple(map(self._sizes.stride, strides))
        return ir.TypeAttr.get(self._spell().write_type(Tensor(shape, DTYPES[dtype], layout)))

    def _spell(self) -> Spelling:
        self._spelling.sizes = tuple(self._sizes.sizes)  # the table grows as it meets expressions
        return self._spelling
