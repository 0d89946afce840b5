"""The `pack-panels` pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from npucc.dialects.index import axes_of
from npucc.dialects.reader import Unit
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.passes.base import UnitPass
from npucc.passes.contract.panels import panels_of
from npucc.passes.contract.roles import matrix_roles, packed_width, panel_width, with_operand


@dataclass(frozen=True)
class PackPanels(UnitPass):
    """Copies the block that a contraction streams into the scratchpad, just before it is used.

        contract %y[d0, d1] <9x32> over 8 {        map %p[d0, d1, d2] <2x8x16> {
          %x[d0, d2], %w[d1, d2] }            ->     %w[16 * d0 + d2, d1] }
                                                   contract %y[d0, d1] <9x32> over 8 {
                                                     %x[d0, d2], %p[d1 floordiv 16, d2, d1 mod 16] }

    Nothing is kept between calls, so a weight that has changed is seen.
    """

    target: Target

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, TileKernel):
            return [unit]
        scratch = list(unit.scratch)
        body = tuple(self._steps(unit.body, scratch))
        return [replace(unit, body=body, scratch=tuple(scratch))]

    def _steps(
        self, steps: Iterable[TileOp | Loop], scratch: list[Tensor]
    ) -> Iterator[TileOp | Loop]:
        for step in steps:
            if isinstance(step, Loop):
                yield replace(step, body=tuple(self._steps(step.body, scratch)))
            elif (roles := matrix_roles(step)) is None or packed_width(roles, self.target):
                yield step
            else:
                dtype = step.result.dtype
                width = panel_width(roles.extents[roles.vector], dtype, self.target)
                panels = panels_of(roles, step.where, roles.depth, width, step.depth)
                shape = panels.shape
                scratch.append(Tensor(shape, dtype, dense_strides(shape), space=Space.SCRATCH))
                yield TileOp(
                    Kind.MAP,
                    scratch[-1],
                    (panels.value,),
                    where=panels.where,
                    origins=step.origins,
                    parallel=shape,
                    at=axes_of(shape, step.depth),
                    depth=step.depth,
                )
                yield with_operand(step, roles.streamed, Access(scratch[-1], panels.indices))
