"""What the passes on a tile kernel's ops have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axes_of
from npucc.dialects.reader import Unit
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Space, Tensor
from npucc.dialects.tile import Loop, TileKernel, TileOp, ops_in
from npucc.passes.ascend.bounds import end_set_by
from npucc.passes.base import UnitPass

Statement = TileOp | Loop
Path = tuple[Loop, ...]
"""The loops around an op, outermost first."""


@dataclass(frozen=True)
class KernelPass(UnitPass):
    """Gives each tile kernel a new body, and the scratch buffers that this writes."""

    @abstractmethod
    def body(self, kernel: TileKernel) -> Iterable[Statement]: ...

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, TileKernel):
            return [unit]
        body = tuple(self.body(unit))
        written = dict.fromkeys(op.result for op in ops_in(body))
        scratch = tuple(tensor for tensor in written if tensor.space is Space.SCRATCH)
        return [replace(unit, body=body, scratch=scratch)]


def replace_ops(
    body: Iterable[Statement], change: Callable[[TileOp], Iterable[Statement]]
) -> Iterator[Statement]:
    for step in body:
        if isinstance(step, Loop):
            yield replace(step, body=tuple(replace_ops(step.body, change)))
        else:
            yield from change(step)


def ops_with_paths(body: Iterable[Statement], path: Path = ()) -> Iterator[tuple[TileOp, Path]]:
    for step in body:
        if isinstance(step, Loop):
            yield from ops_with_paths(step.body, (*path, step))
        else:
            yield step, path


def in_loops(counts: Sequence[Index], *body: Statement) -> tuple[Statement, ...]:
    for count in reversed(counts):
        body = (Loop(count, body),)
    return body


def scratch(shape: Iterable[Index | int], dtype: DType) -> Tensor:
    return Tensor(tuple(map(Index.of, shape)), dtype, space=Space.SCRATCH)


def filling(result: Tensor, value: Scalar, depth: int, where: Iterable[Index] = ()) -> TileOp:
    """A map that defines all of `result`, with one axis for each of its dims."""
    at = axes_of(result.shape, depth)
    return TileOp(
        Kind.MAP, result, (value,), where=tuple(where), parallel=result.shape, at=at, depth=depth
    )


def is_load(op: TileOp) -> bool:
    """After `insert-dma`, only loads read global memory."""
    return any(tensor.space is Space.GLOBAL for tensor in op.operands)


def own_element(tensor: Tensor, depth: int) -> Scalar:
    return scalar.read(tensor, axes_of(tensor.shape, depth))


def ragged_edges(op: TileOp) -> tuple[Index, ...]:
    """The conditions that say where a parallel axis ends, and so which elements are written."""
    own = range(op.depth, op.depth + len(op.parallel))
    parallel = (c for c in op.where if max(c.axes, default=-1) < own.stop)
    return tuple(c for c in parallel if c.axes.isdisjoint(own) or end_set_by(c, own))


def in_two_steps(
    reduce: TileOp, term: Scalar, finish: Callable[[Scalar], Scalar]
) -> tuple[TileOp, TileOp]:
    """A fresh reduce of `term` into a buffer of its own, and a map from there to the result."""
    partial, fresh = scratch(reduce.parallel, term.dtype), replace(reduce, resume=False)
    total = finish(own_element(partial, reduce.depth))
    return (
        replace(
            fresh, kind=Kind.REDUCE, result=partial, values=(term,), at=fresh.axes[: partial.rank]
        ),
        replace(fresh, kind=Kind.MAP, values=(total,), reduced=(), where=ragged_edges(reduce)),
    )
