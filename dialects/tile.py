"""The Python mirror of the `npu_tile` dialect: a kernel as the cores run it.

Axes are numbered by nesting: the grid's first, then each enclosing loop's, then an op's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from npucc.dialects.index import Index, Size, axes_of
from npucc.dialects.stage import Computation
from npucc.dialects.tensor import Access, Shape, Tensor


@dataclass(frozen=True, eq=False)
class TileOp(Computation):
    """A stage on one tile, which writes the elements of the buffer `result` at `at`.

    Its own axes are `parallel`, then `reduced`, and start at position `depth`. The last tile on
    an axis may be ragged: a condition in `where` then cuts it short, and elements that a
    condition on parallel axes alone excludes are not written. `along` counts dims of `result`.

    With `resume`, a reduce or contract starts from what `result` holds and not from the identity.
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


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` `count` times on one core, with one more axis in scope."""

    count: Index
    body: tuple[TileOp | Loop, ...]


@dataclass(frozen=True, eq=False)
class TileKernel:
    """Runs `body` for each point of `grid`, in any order and on any core.

    `arguments` are global buffers: the kernel's inputs, then its outputs. Each point has its own
    `scratch` buffers, which start undefined.
    """

    name: str
    arguments: tuple[Tensor, ...]
    grid: Shape
    scratch: tuple[Tensor, ...]
    body: tuple[TileOp | Loop, ...]
    sizes: tuple[Size, ...] = ()

    @property
    def ops(self) -> list[TileOp]:
        return list(ops_in(self.body))


def ops_in(body: Iterable[TileOp | Loop]) -> Iterator[TileOp]:
    for step in body:
        yield from ops_in(step.body) if isinstance(step, Loop) else (step,)
