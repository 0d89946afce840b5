"""Turns an op's scalar body into vector instructions on whole tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Axis, Index, Quotient
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.ascend.bounds import at_origin, static_steps, sweep
from npucc.passes.ascend.builder import Buffer, Number, memref_type
from npucc.passes.ascend.elements import COMPUTED_AS, held_as, widened
from npucc.passes.ascend.frame import Constant, Frame, Lanes, Value
from npucc.passes.ascend.placement import Placement
from npucc.runtime.errors import UnsupportedError

_EXACT_IN_F32 = 2**22
_UNARY = {"abs": "abs", "exp": "exp", "log": "ln", "sqrt": "sqrt"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round": "rint", "trunc": "trunc"}
_BINARY = {
    name: name for name in ["add", "sub", "mul", "div", "max", "min", "and", "or", "shl", "shr"]
} | {"rem": "mod"}
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge"}
_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or")


class Vectorizer:
    """`report` receives each check, and the mask of the points where it fails."""

    def __init__(
        self,
        frame: Frame,
        placements: Mapping[Tensor, Placement],
        where: Sequence[Index],
        report: Callable[[Frame, Scalar, Value], None],
    ) -> None:
        self.frame, self._builder = frame, frame.builder
        self._placements, self._where, self._report = placements, where, report
        self._values: dict[Scalar, Value] = {}
        self._widened: dict[Tensor, Buffer] = {}

    def value(self, root: Scalar) -> Value:
        for node in scalar.walk(root):
            if node not in self._values:
                self._values[node] = self._compute(node, [self._values[arg] for arg in node.args])
        return self._values[root]

    def _compute(self, node: Scalar, args: list[Value]) -> Value:
        frame, element = self.frame, COMPUTED_AS[node.dtype]
        match node.op:
            case "const":
                return Constant(node.detail, element)
            case "index":
                return self._index(node.detail, element)
            case "holds":
                return self._once(node.detail, "holds", self._holds)
            case "read":
                lanes = self._read(node.detail, args)
                return frame.compare("gt", lanes, 0.0) if node.dtype is DType.BOOL else lanes
            case "check":
                counted = scalar.holds(*self._where, *node.detail.guards)
                self._report(frame, node, self.value(counted & ~node.args[0]))
                return args[0]
            case "select":
                return frame.select(*args)
            case "xor":  # `select-instructions` leaves only the complement
                return frame.apply("ascend.unary", element, args[0], function="not")
            case "cast":
                source = node.args[0].dtype
                rounding = "trunc" if source.is_float else "wrap" if element == "i32" else "rint"
                return frame.cast(args[0], element, rounding)
            case "narrow":
                return frame.cast(frame.cast(args[0], repr(node.detail)), element)
            case "bitcast":
                return self._bitcast(frame.dense(args[0]), element)
            case op if op in _MIRRORED:
                if isinstance(args[0], Constant):
                    return frame.compare(_MIRRORED[op], args[1], args[0])
                return frame.compare(op, *args)
            case op if op in _ROUNDINGS:
                return frame.cast(args[0], element, _ROUNDINGS[op])
            case op if op in _UNARY:
                return frame.apply("ascend.unary", element, args[0], function=_UNARY[op])
            case op if op in _BINARY:
                if op in _COMMUTATIVE and isinstance(args[0], Constant):
                    args.reverse()
                return frame.binary(_BINARY[op], *args)
        raise UnsupportedError(f"the Ascend has no instruction for '{node.op}'")

    def _bitcast(self, lanes: Lanes, element: str) -> Lanes:
        source = lanes.buffer
        type_ = memref_type([source.length], element, source.space)
        view = self._builder.emit("ascend.bitcast", source.memref, result=type_)
        return Lanes(Buffer(view, element, source.length), lanes.strides, lanes.offset)

    def _index(self, index: Index, element: str, plus: Number = 0) -> Lanes:
        """`index + plus`, as a sum of one ramp for each axis and of the quotients that vary."""
        frame, builder = self.frame, self._builder
        fixed, varying = index.split(frame.extents)
        start = builder.arith("addi", builder.index(fixed), plus)
        steps = {atom.position: step for atom, step in varying.items() if isinstance(atom, Axis)}
        terms: list[Lanes] = []
        for position in frame.ordered(steps):
            step = builder.index(steps[position])
            terms.append(frame.arange(element, [position], 0 if terms else start, step))
        terms = terms or [frame.arange(element, (), start, 0)]
        for quotient in (atom for atom in varying if isinstance(atom, Quotient)):
            scale = self._uniform(varying[quotient], element)
            terms.append(frame.binary("mul", self._quotient(quotient, element), scale))
        return functools.reduce(functools.partial(frame.binary, "add"), terms)

    def _uniform(self, index: Index, element: str) -> Value:
        if index.constant is not None:
            return Constant(index.constant, element)
        return self.frame.arange(element, (), self._builder.index(index), 0)

    def _quotient(self, quotient: Quotient, element: str) -> Lanes:
        """The scalar unit divides where the tile starts, so the rest are small numbers."""
        frame, dividend, divisor = self.frame, quotient.dividend, quotient.divisor
        swept = sweep(dividend, frame.padded)
        if swept and divisor.constant and swept[1] + divisor.constant < _EXACT_IN_F32:
            whole = swept[0] // divisor
            rest = frame.small_quotient(
                self._index(dividend - whole * divisor, "i32"), divisor.constant
            )
            rest = rest if element == "i32" else frame.cast(rest, element)
            return rest if whole == 0 else frame.binary("add", rest, self._uniform(whole, element))
        above, below = self._index(dividend, "i64"), self._uniform(divisor, "i64")
        below = frame.binary("max", below, 1)
        rest = frame.binary(
            "mod", frame.binary("add", frame.binary("mod", above, below), below), below
        )
        result = frame.binary("div", frame.binary("sub", above, rest), below)
        return result if element == "i64" else frame.cast(result, element, "wrap")

    def _holds(self, condition: Index) -> Lanes:
        """Only the sign matters, so a margin far from zero is brought near enough for an i32."""
        frame, builder = self.frame, self._builder
        if (swept := sweep(condition, frame.padded)) and swept[1] < _EXACT_IN_F32:
            lowest, width = swept
            near = builder.arith(
                "minsi", builder.arith("maxsi", builder.index(lowest), -width - 1), 0
            )
            margin = self._index(condition - lowest, "i32", near)
        else:
            margin = self._index(condition, "i64")
        return frame.compare("ge", frame.cast(margin, "f32"), 0.0)

    def _read(self, access: Access, lookups: list[Value]) -> Lanes:
        frame, tensor = self.frame, access.tensor
        place = self._placements[tensor]
        address = place.address(access.indices)
        steps = static_steps(address, frame.extents)
        if steps is not None and not lookups:
            offset = at_origin(address, frame.extents)
            lanes = Lanes(place.buffer, steps, offset)
            if frame.needs_gather(lanes):
                lanes = Lanes(self._widened_buffer(tensor), steps, offset)
            return frame.dense(widened(frame, lanes, tensor.dtype))
        source = self._widened_buffer(tensor)
        if not lookups and (swept := sweep(address, frame.extents)):
            lowest, width = swept
            places = self._once(
                address - lowest, "places", lambda at: self._places(self._index(at, "i32"), width)
            )
            return frame.window(source, places, lowest, width + 1)
        places = self._index(address, "i32")
        for dim, lookup in zip(access.lookups, lookups, strict=True):
            lookup = lookup if lookup.element == "i32" else frame.cast(lookup, "i32", "wrap")
            places = frame.binary("add", places, frame.binary("mul", lookup, place.strides[dim]))
        if lookups:
            places = frame.select(self._real_lanes(access), places, Constant(0, "i32"))
        return frame.take(source, self._places(places, source.length - 1))

    def _places(self, places: Lanes, highest: int) -> Lanes:
        """A gather needs every lane's index to be defined and in range, even in the padding."""
        frame = self.frame
        return frame.clamp(frame.dense(places, {*places.strides, frame.last}), 0, highest)

    def _once(self, index: Index, purpose: str, compute: Callable[[Index], Lanes]) -> Lanes:
        """`compute(index)`, outside the loops if it is the same on every tile."""
        frame, builder = self.frame, self._builder
        with builder.outside_loops() if index.axes <= frame.extents.keys() else nullcontext():
            return builder.remember(
                (purpose, index, *frame.extents.items()), lambda: compute(index)
            )

    def _real_lanes(self, access: Access) -> Value:
        """Neither padding nor excluded, so that an index computed from data is defined."""
        frame = self.frame
        lane = frame.arange("f32", [frame.last], 0, 1)
        inside = frame.compare("lt", lane, float(frame.extents[frame.last]))
        return frame.binary("and", inside, self.value(scalar.holds(*self._where, *access.guards)))

    def _widened_buffer(self, tensor: Tensor) -> Buffer:
        buffer = self._placements[tensor].buffer
        if buffer.element != held_as(tensor.dtype) and tensor not in self._widened:
            self._widened[tensor] = widened(*self.frame.whole(buffer), tensor.dtype).buffer
        return self._widened.get(tensor, buffer)
