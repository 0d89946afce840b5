"""Computes scalar expressions, on vectors where they differ from lane to lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects import arithmetic, scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.targets import Target
from npucc.passes.cpu import elements
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.extrema import extreme
from npucc.passes.cpu.memory import MemoryOps


def given(value: Value) -> Scalar:
    """A scalar that stands for a value which has already been computed."""
    assert value.dtype is not None
    return Scalar("given", value.dtype, (), value)


class BodyEmitter:
    def __init__(
        self, memory: MemoryOps, status: Value, messages: Sequence[str], target: Target
    ) -> None:
        """A failed check stores its message's number, counting from one, at `status`."""
        self.memory, self.indices, self.builder = memory, memory.indices, memory.builder
        self.status, self.messages, self.target = status, messages, target
        self.lanes, self.native = target.core.vector_bytes // 4, target.native_math
        self.registers = target.core.registers
        self._crowded: dict[Scalar, Value | None] = {}

    def value(self, root: Scalar) -> Value:
        return self.values([root])[0]

    def values(
        self, roots: Sequence[Scalar], known: dict[Scalar, Value] | None = None
    ) -> list[Value]:
        """Compute the roots in lockstep, so that independent chains overlap in the pipeline."""
        done = {} if known is None else known
        walks = [scalar.walk(root) for root in roots]
        if any(node.op == "usually" for walk in walks for node in walk):
            return self.values([scalar.rewrite(root, scalar.deferred) for root in roots], done)
        # With too few registers for them all, LLVM would run the chains one after the other.
        numbers = [x for walk in walks for x in walk if x.op == "const" and x.dtype.is_float]
        self._crowded = dict.fromkeys(numbers if len(set(numbers)) > self.registers // 3 else ())
        selects = (
            x for walk in walks for x in walk if x.op == "select" and x.args[0].op == "check"
        )
        choosing = {x.args[0] for x in selects if not x.args[0].detail.guards}
        chained = set() if "max" in self.native else _links_of_extrema(walks, roots)
        for nodes in itertools.zip_longest(*walks):
            for node in nodes:
                if node is None or node in done or node in chained:
                    continue
                if _is_extremum(node) and "max" not in self.native:
                    done[node] = self._extremum(node, chained, done)
                elif node.op == "deferred":
                    done[node] = self._usually(node, done)
                else:
                    short = self._tested(node, done, choosing)
                    done[node] = short or self._compute(node, self._operands(node.args, done))
        return [done[root] for root in roots]

    def _usually(self, node: Scalar, done: dict[Scalar, Value]) -> Value:
        """The other value is computed only if some lane needs it."""
        condition, chosen = (done[arg] for arg in node.args)
        chosen = self.builder.broadcast(chosen, max(chosen.lanes, condition.lanes))
        crowded, either = self._crowded, scalar.select(given(condition), given(chosen), node.detail)
        unusual = self._in_any_lane(self.builder.elementwise("arith.xori", condition, True))

        def arm() -> list[Value]:
            with self.builder.work_stays_inside():
                return self.values([either], {**done})

        (result,) = self.builder.branch(unusual, [chosen], arm)
        self._crowded = crowded
        return result

    def _in_any_lane(self, truth: Value) -> Value:
        if not truth.lanes:
            return truth
        either = {"kind": ir.Attribute.parse("#vector.kind<or>")}
        return self.builder.pure("vector.reduction", DType.BOOL, 0, [truth], either)

    def _extremum(self, node: Scalar, chained: set[Scalar], done: dict[Scalar, Value]) -> Value:
        def leaves(node: Scalar) -> list[Scalar]:
            return [x for arg in node.args for x in (leaves(arg) if arg in chained else [arg])]

        operands = leaves(node)
        values = self._operands(operands, done)
        known = [leaf.op == "const" and not math.isnan(leaf.detail) for leaf in operands]
        unknown = [value for value, number in zip(values, known) if not number] or values[:1]
        numbers = list(itertools.compress(values, known))
        return extreme(self.builder, node.op, unknown, numbers, "select" in self.native)

    def _operands(self, nodes: Sequence[Scalar], done: dict[Scalar, Value]) -> list[Value]:
        """The values of `nodes`, with the constants of a crowded body fresh from the stack."""
        builder, values = self.builder, [done[node] for node in nodes]
        inner = max(values, key=lambda value: (value.lanes, value.depth), default=None)
        for number, node in enumerate(nodes):
            if node in self._crowded and inner and inner.lanes and inner.depth == builder.depth:
                vector = builder.broadcast(values[number], inner.lanes)
                values[number] = self._crowded[node] = self._crowded[node] or builder.reloaded(
                    vector
                )
        return values

    def _tested(
        self, node: Scalar, done: dict[Scalar, Value], choosing: Set[Scalar]
    ) -> Value | None:
        """The checks in `choosing` are made by the selects that use them."""
        if node.op == "and" and (ends := _range_of(node)) is not None:
            return self.builder.compare(CmpIPredicate.ult, *map(done.__getitem__, ends))
        check = node.args[0] if node.op == "select" else node
        if check not in choosing or (passed := done[check.args[0]]).lanes:
            return None
        if check is node:
            return passed
        arms = [done[arm] for arm in node.args[1:]]
        lanes = max(arm.lanes for arm in arms)
        return self._report(
            passed, check.detail, *(self.builder.broadcast(x, lanes) for x in arms)
        )[0]

    def _compute(self, node: Scalar, args: list[Value]) -> Value:
        builder, detail = self.builder, node.detail
        match node.op:
            case "given":
                return detail
            case "const":
                return builder.constant(detail, node.dtype)
            case "index":
                return self.indices.value(detail, node.dtype)
            case "holds":
                return self.indices.holds([detail])
            case "read":
                return self.memory.load(detail, args, self.lanes)
            case "bounded":
                return args[0]
            case "narrow":
                tame = detail is DType.BF16 and elements.is_tame(node.args[0])
                return elements.narrow(builder, args[0], detail, "select" in self.native, tame)
            case "cast" if node.args[0].dtype is DType.BOOL and node.dtype.is_float:
                return self.value(scalar.select(given(args[0]), scalar.const(1, node.dtype), 0))
            case "check":
                self._report(args[0], detail)
                return args[0]
            case "div" | "rem" if node.dtype.is_integer:
                args[1] = self._safe_divisor(node, *args)
            case "fma" if "fma" not in self.native:
                return self.value(given(args[0]) * given(args[1]) + given(args[2]))
        name, attributes = arithmetic.spell(node)
        return builder.elementwise(name, *args, dtype=node.dtype, attributes=attributes)

    def _safe_divisor(self, node: Scalar, dividend: Value, divisor: Value) -> Value:
        """One in place of a divisor that would trap, which a lane past the end may well hold."""
        if node.args[1].op == "const" and node.args[1].detail not in (0, -1):
            return divisor
        top, bottom = given(dividend), given(divisor)
        traps = bottom.eq(0) | (bottom.eq(-1) & top.eq(node.dtype.lowest))
        return self.value(scalar.select(traps, 1, bottom))

    def _report(self, passed: Value, check: scalar.Check, *arms: Value) -> list[Value]:
        """Fail the kernel unless it has passed, and choose between any `arms` as a select does."""
        builder = self.builder
        if passed.lanes or check.guards:
            failed = self._in_any_lane(self.value(~given(passed) & scalar.holds(*check.guards)))
            passed = self.value(~given(failed))
        number = builder.constant(self.messages.index(check.message) + 1, DType.I32)
        return builder.unless_failed(passed, number, self.status, arms[:1], arms[1:])


def _range_of(test: Scalar) -> tuple[Scalar, ...] | None:
    """`x` and `n` if it is `0 <= x and x < n`, which is one comparison without signs."""
    match test.args:
        case [Scalar(op="le", args=[zero, x]), Scalar(op="lt", args=[same, end])] if x is same:
            is_size = end.op in ("const", "index") and x.dtype.is_integer
            if is_size and zero is scalar.const(0, x.dtype) and Index.of(end.detail).nonnegative:
                return x, end
    return None


def _is_extremum(node: Scalar) -> bool:
    return node.op in ("max", "min") and node.dtype.is_float


def _links_of_extrema(walks: Sequence[Sequence[Scalar]], roots: Sequence[Scalar]) -> set[Scalar]:
    """The maxima that only other maxima use, and likewise the minima."""
    nodes = set(itertools.chain(*walks))
    needed = {arg for node in nodes for arg in node.args if arg.op != node.op}
    return set(filter(_is_extremum, nodes)) - needed - set(roots)
