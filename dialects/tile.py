"""The Python mirror of the `npu_tile` dialect: a kernel as the cores run it.

Axes are numbered by nesting: the grid's first, then each enclosing loop's, then an op's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, Size, axes_of
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Computation, Kind
from npucc.dialects.tensor import Access, Shape, Space, Tensor

ANY_COUNT = Index.of(2**62)
"""The extent of an axis that stands for data."""


@dataclass(frozen=True, eq=False)
class TileOp(Computation):
    """A stage on one tile, which writes the elements of the buffer `result` at `at`.

    Its own axes are `parallel`, then `reduced`, and start at position `depth`. The last tile on
    an axis may be ragged: a condition in `where` then cuts it short, and elements that a
    condition on parallel axes alone excludes are not written. `along` counts dims of `result`.

    With `resume`, a reduce or contract starts from what `result` holds and not from the identity.
    So does a scatter, whose tile is then one element thick on `along`, with positions beyond it.
    A sort then merges whole rows of `result`, whose pieces of its own length are each in order.
    """

    parallel: Shape = ()
    at: tuple[Index, ...] = ()
    depth: int = 0
    resume: bool = False

    @cached_property
    def extents(self) -> Shape:
        return (*self.parallel, *self.reduced)

    @cached_property
    def axes(self) -> tuple[Index, ...]:
        return axes_of(self.extents, self.depth)

    @cached_property
    def write(self) -> Access:
        return Access(self.result, self.at)

    @property
    def reads_its_result(self) -> bool:
        return self.resume or self.result in self.operands


class Turns(Enum):
    """Who runs the turns of a loop, and when."""

    IN_ORDER = "in_order"
    APART = "apart"
    """Each turn has a core of its own, with its own copy of every scratch buffer."""
    STAGGERED = "staggered"
    """The body is two pairs of a matrix core's work and `APART` loops, which may run at different
    turns. Of two such loops in a row, the first only copies for the second. A kernel with these
    turns has such a body, or one such loop whose turns run on from each point into the next."""


@dataclass(frozen=True)
class DataBound:
    """A loop may skip the turns in which `position` is below `hidden` at every one of `places`.

    `hidden` is a global buffer that the kernel does not write. A place past its end is its last.
    """

    position: Index
    hidden: Tensor
    places: tuple[tuple[Index, ...], ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` `count` times on one core, with one more axis in scope.

    It skips the turns for which one of `where` is negative. Each is a bound on that axis.
    """

    count: Index
    body: tuple[Statement, ...]
    where: tuple[Index, ...] = ()
    turns: Turns = Turns.IN_ORDER
    bounds: tuple[DataBound, ...] = ()


Statement = TileOp | Loop
EnclosingLoops = tuple[Loop, ...]
"""The loops around an op, outermost first."""


@dataclass(frozen=True, eq=False)
class TileKernel:
    """Runs `body` for each point of `grid`, in any order and on any core.

    `arguments` are global buffers: the kernel's inputs, then its outputs that are not tied to
    one. Each point has its own `scratch` buffers, which start undefined. So do the last
    `workspaces` arguments, through which the cores that work on one point pass data.
    """

    name: str
    arguments: tuple[Tensor, ...]
    grid: Shape
    scratch: tuple[Tensor, ...]
    body: tuple[Statement, ...]
    sizes: tuple[Size, ...] = ()
    workspaces: int = 0
    turns: Turns = Turns.IN_ORDER
    """Of the points that one core gets."""
    part: tuple[int, ...] = ()
    strip: tuple[int, ...] = ()
    """If vector cores share the tile of a matrix core: what each takes, and how much at a time."""

    @staticmethod
    def of(
        name: str,
        arguments: tuple[Tensor, ...],
        grid: Shape,
        body: Iterable[Statement],
        sizes: tuple[Size, ...],
    ) -> TileKernel:
        """The kernel whose scratch buffers are those that `body` writes."""
        body = tuple(body)
        written = dict.fromkeys(op.result for op in ops_in(body))
        buffers = tuple(tensor for tensor in written if tensor.space is not Space.GLOBAL)
        return TileKernel(name, arguments, grid, buffers, body, sizes)

    def with_body(self, body: Iterable[Statement]) -> TileKernel:
        kernel = TileKernel.of(self.name, self.arguments, self.grid, body, self.sizes)
        return replace(self, body=kernel.body, scratch=kernel.scratch)

    @property
    def workspace_buffers(self) -> tuple[Tensor, ...]:
        return self.arguments[len(self.arguments) - self.workspaces :]

    @property
    def ops(self) -> list[TileOp]:
        return list(ops_in(self.body))

    @cached_property
    def messages(self) -> tuple[str, ...]:
        """Those of its checks. A kernel reports a failure by the number of one, from one."""
        checks = (node for op in self.ops for node in op.nodes if node.op == "check")
        return tuple(dict.fromkeys(check.detail.message for check in checks))


def ops_in(body: Iterable[Statement]) -> Iterator[TileOp]:
    for step in body:
        yield from ops_in(step.body) if isinstance(step, Loop) else (step,)


def replace_ops(
    body: Iterable[Statement], change: Callable[[TileOp], Iterable[Statement]]
) -> Iterator[Statement]:
    for step in body:
        if isinstance(step, Loop):
            yield replace(step, body=tuple(replace_ops(step.body, change)))
        else:
            yield from change(step)


def ops_with_paths(
    body: Iterable[Statement], path: EnclosingLoops = ()
) -> Iterator[tuple[TileOp, EnclosingLoops]]:
    for step in body:
        if isinstance(step, Loop):
            yield from ops_with_paths(step.body, (*path, step))
        else:
            yield step, path


def in_loops(counts: Sequence[Index], *body: Statement) -> tuple[Statement, ...]:
    for count in reversed(counts):
        body = (Loop(count, body),)
    return body


def scratch(shape: Iterable[Index | int], dtype: DType, space: Space = Space.SCRATCH) -> Tensor:
    return Tensor(tuple(map(Index.of, shape)), dtype, space=space)


def filling(result: Tensor, value: Scalar, depth: int, where: Iterable[Index] = ()) -> TileOp:
    """A map that defines all of `result`, with one axis for each of its dims."""
    at = axes_of(result.shape, depth)
    return TileOp(
        Kind.MAP, result, (value,), where=tuple(where), parallel=result.shape, at=at, depth=depth
    )


def own_element(tensor: Tensor, depth: int) -> Scalar:
    return scalar.read(tensor, axes_of(tensor.shape, depth))
