"""The one vocabulary of scalar operations that every stage's body is written in.

Scalars are interned, so equal expressions are the same object and `==` is identity: compare
values with `eq` and `ne`. Python numbers take the type of the scalar beside them; nothing else is
promoted silently.

| ops | meaning |
|---|---|
| const, index, holds | a number; the value of an `Index`; whether an `Index` is at least zero |
| read, check | an element of a tensor; a condition whose failure is an error at run time |
| masked | a softmax's score, which counts for nothing where an `Index` is below a number |
| add, sub, mul, neg, abs, fma | integers wrap |
| div, rem | integers truncate towards zero, and give an arbitrary value for a zero divisor |
| max, min | NaN wins; on bools they are `or` and `and` |
| and, or, xor, shl, shr | `shr` keeps the sign; shifts must be below the width |
| eq, ne, lt, le, select | only `ne` holds for NaN |
| usually | a select that nearly always takes its first value, so the other may wait until needed |
| bounded | an integer, with the promise that its magnitude is at most a number |
| cast, bitcast, narrow | `narrow` rounds or wraps as storing in a smaller type and reading back |
| `FLOAT_FUNCTIONS` | as in C; `round` takes ties to even |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, conditions
from npucc.dialects.operators import Operators
from npucc.dialects.tensor import Access, Tensor

COMPARISONS = ("eq", "ne", "lt", "le")
FLOAT_FUNCTIONS = (
    *("sqrt", "floor", "ceil", "round", "trunc", "copysign"),
    *("exp", "expm1", "log", "log1p", "pow", "tanh", "erf", "sin", "cos", "atan", "atan2"),
)
_MOST_DIVISIONS = 16


@dataclass(frozen=True)
class Check:
    """The error that a `check` raises, at the points where no guard is negative."""

    message: str
    guards: tuple[Index, ...] = ()

    def map_indices(self, change: Callable[[Index], Index]) -> Check:
        return Check(self.message, conditions(map(change, self.guards)))


class Scalar(Operators):
    """`op` applied to `args`. `detail` is the op's number, Index, Access, Check or DType."""

    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    detail: Any
    _interned: WeakValueDictionary[Any, Scalar] = WeakValueDictionary()

    def __new__(
        cls, op: str, dtype: DType, args: tuple[Scalar, ...] = (), detail: Any = None
    ) -> Scalar:
        # Keyed by text, because NaN differs from itself and -0.0 equals 0.0.
        key = op, dtype, args, repr(detail) if op == "const" else detail
        if (self := cls._interned.get(key)) is None:
            self = cls._interned[key] = super().__new__(cls)
            self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        return self

    @staticmethod
    def applied(op: str, *operands: ScalarLike) -> Scalar:
        return apply(op, *operands)

    def __invert__(self) -> Scalar:
        return self ^ (True if self.dtype is DType.BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value while compiling: use select")

    def __repr__(self) -> str:
        return f"{self.op}<{self.dtype!r}>"

    def cast(self, dtype: DType) -> Scalar:
        """Convert to `dtype`; the result is held in its compute type."""
        compute = dtype.compute
        if compute is self.dtype:
            return self.narrow(dtype)
        if compute is DType.BOOL:
            return self.ne(0)
        if self.op == "const" and (compute.is_float or math.isfinite(self.detail)):
            return const(self.detail, compute).narrow(dtype)
        if _is_widened(self):
            return self.args[0].cast(dtype)
        return Scalar("cast", compute, (self,)).narrow(dtype)

    def narrow(self, dtype: DType) -> Scalar:
        """Round or wrap to a value of `dtype`, whose compute type this has."""
        exact = dtype.bits == self.dtype.bits or _is_exact(self, dtype, depth=8)
        return self if exact else Scalar("narrow", self.dtype, (self,), dtype)

    def bitcast(self, dtype: DType) -> Scalar:
        return self if dtype is self.dtype else Scalar("bitcast", dtype, (self,))

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """The indices that this op itself holds, guards included."""
        if self.op == "read":
            return (*self.detail.indices, *self.detail.guards)
        if self.op == "check":
            return tuple(self.detail.guards)
        return (self.detail,) if self.op in ("index", "holds", "masked") else ()


ScalarLike = Scalar | float


def const(value: float, dtype: DType) -> Scalar:
    dtype = dtype.compute
    if dtype.is_float:
        with np.errstate(over="ignore"):
            value = float(np.float32(value) if dtype is DType.F32 else value)
    elif dtype.is_integer:
        value = dtype.wrap(int(value))
    else:
        value = bool(value)
    return Scalar("const", dtype, (), value)


def index_value(index: Index, dtype: DType | None = None) -> Scalar:
    """`index` as an i32 or i64: by default the first that is sure to hold it."""
    if dtype is None:
        fits = all(
            limit is not None and limit < 2**31 - 1 for limit in (index.limit, (-index).limit)
        )
        dtype = DType.I32 if fits else DType.I64
    if index.constant is not None:
        return const(index.constant, dtype)
    return Scalar("index", dtype, (), index)


def holds(*indices: Index) -> Scalar:
    """Whether all of `indices` are at least zero."""
    open_ones = conditions(indices)
    if any((-1 - index).nonnegative for index in open_ones):
        return const(False, DType.BOOL)
    tests = [Scalar("holds", DType.BOOL, (), index) for index in open_ones]
    return reduce(Scalar.__and__, tests, const(True, DType.BOOL))


def read(tensor: Tensor, indices: Sequence[Index | Scalar]) -> Scalar:
    """An element of `tensor`. An index that is data must already be known to be in range."""
    lookups = {dim: at for dim, at in enumerate(indices) if isinstance(at, Scalar)}
    plain = tuple(ZERO if isinstance(at, Scalar) else at for at in indices)
    mixed = len({at.dtype for at in lookups.values()}) > 1
    positions = (at.cast(DType.I64) if mixed else at for at in lookups.values())
    return load(Access(tensor, plain, lookups=tuple(lookups)), *positions)


def load(access: Access, *lookups: Scalar) -> Scalar:
    if any((-1 - guard).nonnegative for guard in access.guards):
        return const(0, access.tensor.dtype)
    return Scalar("read", access.tensor.dtype.compute, lookups, access)


def check(condition: Scalar, message: str) -> Scalar:
    """`condition`, which also fails the kernel with `message` if it is ever false.

    The kernel runs on, so use the result to stay safe: `select(check(ok, "..."), index, 0)`.
    """
    if condition.op == "const" and condition.detail:
        return condition
    return Scalar("check", DType.BOOL, (condition,), Check(message))


def masked(score: Scalar, hidden: Scalar, position: Index) -> Scalar:
    """`score`, with the promise that a mask hides it wherever `position` is below `hidden`."""
    return Scalar("masked", score.dtype, (score, hidden), position)


def without_masks(value: Scalar) -> Scalar:
    return rewrite(value, lambda node: node.args[0] if node.op == "masked" else node)


def select(condition: Scalar, chosen: ScalarLike, otherwise: ScalarLike) -> Scalar:
    chosen, otherwise = _typed(chosen, otherwise)
    if condition.op == "const" or chosen is otherwise:
        return chosen if chosen is otherwise or condition.detail else otherwise
    return Scalar("select", chosen.dtype, (condition, chosen, otherwise))


def usually(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Scalar:
    return Scalar("usually", chosen.dtype, (condition, chosen, otherwise))


def bounded(value: Scalar, limit: int) -> Scalar:
    return Scalar("bounded", value.dtype, (value,), limit)


def protected(value: Scalar, guards: Sequence[Index]) -> Scalar:
    """`value`, made harmless (and arbitrary) where one of `guards` is negative."""

    def protect(node: Scalar) -> Scalar:
        if node.op not in ("read", "check"):
            return node
        detail = replace(node.detail, guards=conditions((*node.detail.guards, *guards)))
        return _rebuild(node, node.args, detail)

    return rewrite(value, protect) if guards else value


def is_plain(value: Scalar) -> bool:
    """Whether `value` is a read with no guard, at indices that are not data."""
    return value.op == "read" and not value.args and not value.detail.guards


def plain_read(value: Scalar) -> Access | None:
    return value.detail if is_plain(value) else None


def guarded(guards: Sequence[Index], value: Scalar, fill: ScalarLike) -> Scalar:
    """`value` where all of `guards` are at least zero, and `fill` elsewhere."""
    return select(holds(*guards), protected(value, conditions(guards)), fill)


def either(test: Index, chosen: Scalar, otherwise: Scalar) -> Scalar:
    """`chosen` where `test` is at least zero. Neither reads anything where it is not used."""
    return guarded([test], chosen, protected(otherwise, conditions([-1 - test])))


def apply(op: str, *operands: ScalarLike) -> Scalar:
    """The arithmetic op, comparison or float function called `op`."""
    args = _typed(*operands)
    if op in COMPARISONS:
        if args[0].dtype is DType.BOOL and op in ("lt", "le"):
            return ~args[0] & args[1] if op == "lt" else ~args[0] | args[1]
        if all(map(_is_widened, args)) and args[0].args[0].dtype is args[1].args[0].dtype:
            args = args[0].args[0], args[1].args[0]
        return Scalar(op, DType.BOOL, args)
    if op in ("neg", "fma") and not args[0].dtype.is_float:
        return 0 - args[0] if op == "neg" else args[0] * args[1] + args[2]
    if args[0].dtype is DType.BOOL:
        op = {"max": "or", "min": "and", "add": "or", "mul": "and"}.get(op, op)
    if len(args) == 2:
        for position, arg in enumerate(args):
            if arg.op == "const" and _is_neutral(op, arg, position):
                return args[1 - position]
            if arg.op == "const" and arg.dtype is DType.BOOL and op in ("and", "or"):
                return arg
    return Scalar(op, args[0].dtype, args)


def exp_below(value: Scalar, top: Scalar) -> Scalar:
    """`exp(value - top)` for a value that is at most `top`, and zero if both are -inf."""
    return apply("exp", value - apply("max", top, float(np.finfo(top.dtype.value).min)))


def walk(*roots: Scalar) -> list[Scalar]:
    """Every distinct node under `roots`, each after its arguments."""
    done: dict[Scalar, None] = {}
    stack = list(reversed(roots))
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def usual_walk(*roots: Scalar) -> list[Scalar]:
    """`walk`, without the values that a `usually` seldom needs."""
    nodes = walk(*roots)
    if all(node.op != "usually" for node in nodes):
        return nodes
    return walk(*(rewrite(root, deferred) for root in roots))


def deferred(node: Scalar) -> Scalar:
    """As a detail, such a value is out of a walk's sight."""
    is_usually = node.op == "usually"
    return Scalar("deferred", node.dtype, node.args[:2], node.args[2]) if is_usually else node


def rewrite(root: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    """Rebuild `root` from the leaves up, passing each rebuilt node through `change`."""
    if not root.args:
        return change(root)
    new: dict[Scalar, Scalar] = {}
    changed: set[Scalar] = set()
    for node in walk(root):
        args = tuple(map(new.__getitem__, node.args))
        rebuilt = node if args == node.args else _rebuild(node, args, node.detail)
        # A node may fold into one under it, which must not be changed a second time.
        new[node] = rebuilt if rebuilt.args != args and rebuilt in changed else change(rebuilt)
        changed.add(new[node])
    return new[root]


def map_indices(root: Scalar, change: Callable[[Index], Index]) -> Scalar:
    def reindexed(node: Scalar) -> Scalar:
        if not node.indices:
            return node
        plain = isinstance(node.detail, Index)
        detail = change(node.detail) if plain else node.detail.map_indices(change)
        return _rebuild(node, node.args, detail)

    return rewrite(root, reindexed)


def substitute(root: Scalar, axes: Mapping[int, Index]) -> Scalar:
    return _substitute(root, tuple(axes.items()))


@cached_for_a_compile
def _substitute(root: Scalar, pairs: tuple[tuple[int, Index], ...]) -> Scalar:
    axes = dict(pairs)
    return map_indices(root, lambda index: index.substitute(axes))


def map_accesses(root: Scalar, change: Callable[[Access], Access]) -> Scalar:
    return rewrite(root, lambda n: load(change(n.detail), *n.args) if n.op == "read" else n)


def axes_used(nodes: Iterable[Scalar]) -> frozenset[int]:
    return frozenset[int]().union(*(index.axes for node in nodes for index in node.indices))


def is_tangled(root: Scalar) -> bool:
    """Whether an index has grown too large to build on. Reshapes and transposes that do not
    cancel multiply its size, so a chain of them must be cut by storing a result.
    """
    return any(index.divisions > _MOST_DIVISIONS for node in walk(root) for index in node.indices)


def _rebuild(node: Scalar, args: tuple[Scalar, ...], detail: Any) -> Scalar:
    match node.op:
        case "index":
            return index_value(detail, node.dtype)
        case "holds":
            return holds(detail)
        case "read":
            return load(detail, *args)
        case "select":
            return select(*args)
        case "cast":
            return args[0].cast(node.dtype)
        case "narrow":
            return args[0].narrow(detail)
        case "check" | "bitcast" | "masked" | "usually" | "bounded":
            return Scalar(node.op, node.dtype, args, detail)
    return apply(node.op, *args)


def _typed(*operands: ScalarLike) -> tuple[Scalar, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(dtypes) != 1:
        raise TypeError(f"operands need one dtype, but are {operands}")
    (dtype,) = dtypes
    return tuple(x if isinstance(x, Scalar) else const(x, dtype) for x in operands)


def _is_exact(node: Scalar, dtype: DType, depth: int) -> bool:
    """Whether `dtype` is sure to hold the value as it is."""
    if node.op in ("max", "min", "select") or (node.op in ("neg", "abs") and dtype.is_float):
        choices = node.args[node.op == "select" :]
        return depth > 0 and all(_is_exact(choice, dtype, depth - 1) for choice in choices)
    if node.op == "const":
        return bool(node.detail in (0, 1) or math.isinf(node.detail))
    if node.op == "cast" and dtype.is_float and node.args[0].op == "read":
        return bool(node.args[0].detail.tensor.dtype.bytes == 1)
    source = node.detail.tensor.dtype if node.op == "read" else node.detail
    return node.op in ("read", "narrow") and source is dtype


def _is_widened(node: Scalar) -> bool:
    """Whether `node` is a cast that loses nothing."""
    widenings = (DType.I32, DType.I64), (DType.F32, DType.F64)
    return node.op == "cast" and (node.args[0].dtype, node.dtype) in widenings


def _is_neutral(op: str, constant: Scalar, position: int) -> bool:
    value, dtype = constant.detail, constant.dtype
    if op in ("add", "sub") and dtype.is_float and value == 0:
        negative = math.copysign(1, value) < 0  # adding +0.0 would turn -0.0 into it
        return negative if op == "add" else position == 1 and not negative
    either = {"add": 0, "mul": 1, "or": 0, "xor": 0, "max": dtype.lowest, "min": dtype.highest}
    either["and"] = True if dtype is DType.BOOL else -1
    right = {"sub": 0, "div": 1, "shl": 0, "shr": 0}
    return bool(value == either.get(op) or (position == 1 and value == right.get(op)))
