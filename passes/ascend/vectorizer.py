"""Turns an op's scalar body into vector instructions on whole tiles."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from npucc.dialects import scalar
from npucc.dialects.ascend.instructions import per_block
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Axis, Index, Quotient
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.quantization import BYTES
from npucc.passes.ascend.bounds import at_origin, static_steps, sweep
from npucc.passes.ascend.builder import STORED_AS, ChipBuffer
from npucc.passes.ascend.bytes_as_floats import before_saturation
from npucc.passes.ascend.elements import COMPUTED_AS, held_as, narrowed, widened
from npucc.passes.ascend.frame import Constant, Frame, Lanes, Value
from npucc.passes.ascend.placement import Placement
from npucc.passes.ascend.tile_ops import replace_nodes
from npucc.passes.ascend.transfers import element_at
from npucc.runtime.errors import UnsupportedError

_EXACT_IN_F32 = 2**22
_WORTH_A_BRANCH = 1024  # lanes
_UNARY = {"abs": "abs", "exp": "exp", "log": "ln", "sqrt": "sqrt"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round": "rint", "trunc": "trunc"}
_BINARY = {
    name: name for name in ["add", "sub", "mul", "div", "max", "min", "and", "or", "shl", "shr"]
} | {"rem": "mod"}
_BYTES = "i8", "ui8"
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
        self._placements, self.where, self._report = placements, where, report
        self._values: dict[Scalar, Value] = {}
        self._wide_values: dict[Scalar, Value] = {}
        self._starts_inside = all(at_origin(each, frame.extents).nonnegative for each in where)
        self._defined: set[Scalar] = set()
        self._widened: dict[Tensor, ChipBuffer] = {}

    def value(self, root: Scalar, stored_as: DType | None = None) -> Value:
        """In its compute type, or perhaps already in the narrow one that it will be stored as."""
        if stored_as and (source := before_saturation(root, stored_as)) is not None:
            return narrowed(self.frame, self.value(source, DType.F16), stored_as)
        if stored_as in (DType.F16, DType.BF16):
            root = root.narrow(stored_as)
        root = replace_nodes(root, lambda _, rebuilt: self._at_edges(rebuilt))
        nodes = scalar.walk(root)
        uses = Counter(arg for node in nodes for arg in node.args)
        unrounded = {x for node in nodes if node.detail is not DType.F16 for x in node.args}
        for node in nodes:
            if node not in self._values:
                self._note_if_defined(node)
                half = self._in_f16(node, is_rounded=node is not root and node not in unrounded)
                if node.op == "edge":
                    self._values[node] = self._edge(node, is_only_user=uses[node.args[0]] == 1)
                else:
                    self._values[node] = half or self._compute(node)
        value = self._values[root]
        is_ready = stored_as is not None and value.element == STORED_AS[stored_as]
        return value if is_ready else self._wide(root)

    def _wide(self, node: Scalar) -> Value:
        """A 16-bit float or a byte is widened only when something needs that."""
        value = self._values[node]
        if isinstance(value, Constant) or value.element not in ("f16", "bf16", *_BYTES):
            return value
        if node not in self._wide_values:
            self._wide_values[node] = widened(self.frame, value, node.dtype)
        return self._wide_values[node]

    def _in_f16(self, node: Scalar, is_rounded: bool) -> Value | None:
        """Twice the lanes and no casts, where the result is the very same.

        A sum or product of two f16 that is rounded to f32 first still rounds to the same f16.
        """
        frame, numbers = self.frame, node.args[node.op == "select" :]
        flips = node.op == "mul" and any(x.op == "const" and x.detail == -1 for x in numbers)
        rounds = is_rounded and node.op in ("add", "sub", "mul")
        if not (node.op in ("max", "min", "abs", "select") or flips or rounds):
            return None
        args = [_as_f16(self._values[arg]) for arg in numbers]
        halves = [arg for arg in args if arg is not None]
        in_rows = any(frame.last in arg.strides for arg in halves)
        if len(halves) < len(args) or not in_rows or frame.granule < per_block("f16"):
            return None
        if node.op == "select":
            return frame.select(self._values[node.args[0]], *halves)
        if node.op == "abs":
            return frame.apply("ascend.unary", "f16", *halves, function="abs")
        return self._binary(node, halves)

    def _note_if_defined(self, node: Scalar) -> None:
        guarded = node.op == "read" and (node.detail.guards or node.args)
        if self._starts_inside and not guarded and self._defined.issuperset(node.args):
            self._defined.add(node)

    def _binary(self, node: Scalar, args: list[Value]) -> Value:
        """One element meets a tile by way of the scalar unit, which may read only what is set."""
        nodes = list(node.args)
        if node.op in _COMMUTATIVE and (
            isinstance(args[0], Constant) or (args[1].strides and not args[0].strides)
        ):
            args, nodes = args[::-1], nodes[::-1]
        lhs, rhs = args
        is_one = isinstance(rhs, Lanes) and not rhs.strides and rhs.element in ("f16", "f32")
        if isinstance(rhs, Lanes) and is_one and lhs.strides and nodes[1] in self._defined:
            number = element_at(self._builder, rhs.buffer, self._builder.index(rhs.offset))
            rhs = Constant(number, rhs.element)
        return self.frame.binary(_BINARY[node.op], lhs, rhs)

    def _compute(self, node: Scalar) -> Value:
        frame, element = self.frame, COMPUTED_AS[node.dtype]
        if node.op == "narrow":
            value = self._values[node.args[0]]
            is_done = value.element == repr(node.detail)
            return value if is_done else frame.cast(self._wide(node.args[0]), repr(node.detail))
        if node.op == "cast" and element == "f32" and self._values[node.args[0]].element in _BYTES:
            return frame.cast(self._values[node.args[0]], "f16")
        args = list(map(self._wide, node.args))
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
                counted = scalar.holds(*self.where, *node.detail.guards)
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
            case "bitcast":
                return frame.bitcast(frame.dense(args[0]), element)
            case op if op in _MIRRORED:
                if isinstance(args[0], Constant):
                    return frame.compare(_MIRRORED[op], args[1], args[0])
                return frame.compare(op, *args)
            case op if op in _ROUNDINGS:
                return frame.cast(args[0], element, _ROUNDINGS[op])
            case op if op in _UNARY:
                return frame.apply("ascend.unary", element, args[0], function=_UNARY[op])
            case op if op in _BINARY:
                return self._binary(node, args)
        raise UnsupportedError(f"the Ascend has no instruction for '{node.op}'")

    def _index(self, index: Index, element: str) -> Lanes:
        """A sum of one ramp for each axis, of the quotients that vary, and of what does not.

        That comes last, so that the ramps are the same on every tile.
        """
        frame, builder = self.frame, self._builder
        fixed, varying = index.split(frame.extents)
        start = builder.index(fixed)
        early = start if isinstance(start, int) or element == "i64" else 0
        steps = {atom.position: step for atom, step in varying.items() if isinstance(atom, Axis)}
        terms: list[Value] = []
        for position in frame.ordered(steps):
            step = builder.index(steps[position])
            terms.append(frame.arange(element, [position], 0 if terms else early, step))
        terms = terms or [frame.arange(element, (), early, 0)]
        for quotient in (atom for atom in varying if isinstance(atom, Quotient)):
            scale = self._uniform(varying[quotient], element)
            terms.append(frame.binary("mul", self._quotient(quotient, element), scale))
        terms += [] if early is start else [frame.uniform(start, element)]
        return frame.dense(functools.reduce(functools.partial(frame.binary, "add"), terms))

    def _uniform(self, index: Index, element: str) -> Value:
        return self.frame.uniform(self._builder.index(index), element)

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
        """Only the sign matters, so a margin far from zero is brought near enough for an f32."""
        frame, builder = self.frame, self._builder
        if not (swept := sweep(condition, frame.padded)) or swept[1] >= _EXACT_IN_F32:
            return frame.compare("ge", frame.cast(self._index(condition, "i64"), "f32"), 0.0)
        lowest, width = swept
        least = builder.arith("minsi", builder.arith("maxsi", builder.index(-lowest), 0), width + 1)
        ramp = frame.cast(self._index(condition - lowest, "i32"), "f32")
        return frame.compare("ge", ramp, frame.uniform(least, "f32"))

    def _at_edges(self, node: Scalar) -> Scalar:
        """A choice of a number outside some bounds, as an `edge` op that most tiles can skip."""
        if node.op != "select" or node.dtype is not DType.F32:
            return node
        test, value, fill = node.args
        if value.op == "const" and test.op == "holds":
            test, value, fill = scalar.holds(-1 - test.detail), fill, value
        parts = scalar.walk(test)
        if fill.op != "const" or any(each.op not in ("and", "holds") for each in parts):
            return node
        bounds = [each.detail for each in parts if each.op == "holds"]
        own = self.frame.extents
        moving = [c for c in bounds if c.axes - own.keys() and sweep(c, own)]
        if not moving or self.frame.volume(own) < _WORTH_A_BRANCH:
            return node
        others = scalar.holds(*(c for c in bounds if c not in moving))
        return Scalar("edge", node.dtype, (scalar.select(others, value, fill), fill), (*moving,))

    def _edge(self, node: Scalar, is_only_user: bool) -> Lanes:
        frame, builder, (inner, fill) = self.frame, self._builder, node.args
        value, number = self._values[inner], _as_f16(self._values[fill])
        if value.element != "f16" or number is None or frame.granule < per_block("f16"):
            value, number = self._wide(inner), self._values[fill]
        axes = {*value.strides, frame.last}.union(
            *(c.axes & frame.extents.keys() for c in node.detail)
        )
        held = (place.buffer for place in self._placements.values())
        is_spare = is_only_user and inner.op not in ("read", "bitcast")
        if isinstance(value, Lanes) and is_spare and value.buffer not in held:
            del self._values[inner]
            self._wide_values.pop(inner, None)
            lanes = frame.dense(value, axes)
        else:
            lanes = frame.private(value, axes)
        for condition in node.detail:
            lowest, _ = sweep(condition, frame.extents) or (ZERO, 0)
            with builder.when([builder.index(-1 - lowest)]):
                mask = frame.dense(self._holds(condition), axes)
                builder.emit("ascend.select", *map(frame.flat, (mask, lanes, number, lanes)))
        return lanes

    def _read(self, access: Access, lookups: list[Value]) -> Lanes:
        frame, tensor = self.frame, access.tensor
        place = self._placements[tensor]
        address = place.address(access.indices)
        steps = static_steps(address, frame.extents)
        if steps is not None and not lookups:
            offset = at_origin(address, frame.extents)
            lanes = frame.with_margins(frame.turned(Lanes(place.buffer, steps, offset)))
            if frame.needs_gather(lanes) or (
                frame.volume(frame.extents) > frame.granule and not steps
            ):
                lanes = Lanes(self._widened_buffer(tensor), steps, offset)
            is_lazy = tensor.dtype.is_float or tensor.dtype in BYTES
            return lanes if is_lazy else widened(frame, lanes, tensor.dtype)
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
            places = frame.select(self.real_lanes(access.guards), places, Constant(0, "i32"))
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

    def real_lanes(self, guards: Sequence[Index] = ()) -> Value:
        """Neither padding nor excluded, so that an index computed from data is defined."""
        frame = self.frame
        lane = frame.arange("f32", [frame.last], 0, 1)
        inside = frame.compare("lt", lane, float(frame.extents[frame.last]))
        return frame.binary("and", inside, self.value(scalar.holds(*self.where, *guards)))

    def _widened_buffer(self, tensor: Tensor) -> ChipBuffer:
        buffer = self._placements[tensor].buffer
        if buffer.element != held_as(tensor.dtype) and tensor not in self._widened:
            self._widened[tensor] = widened(*self.frame.whole(buffer), tensor.dtype).buffer
        return self._widened.get(tensor, buffer)


def _as_f16(value: Value) -> Value | None:
    if isinstance(value, Lanes):
        return value if value.element == "f16" else None
    with np.errstate(over="ignore"):
        is_exact = value.element == "f32" and float(np.float16(value.value)) == value.value
    return Constant(value.value, "f16") if is_exact else None
