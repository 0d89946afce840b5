"""The `expand-math` pass."""

from dataclasses import dataclass, replace
from functools import partial

from npucc.dialects.reader import Unit
from npucc.dialects.targets import Target
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.passes.base import UnitPass
from npucc.passes.levels import TILES
from npucc.passes.math.functions import expand
from npucc.passes.math.ranges import at_most_zero

Body = tuple[TileOp | Loop, ...]


@dataclass(frozen=True)
class ExpandMath(UnitPass):
    """Rewrite the float functions that the target lacks as branch-free arithmetic.

        %y = math.tanh %x : f32

    becomes

        %s = arith.mulf %x, %x : f32
        ...                              // two polynomials in %s
        %r = arith.divf %above, %below : f32
        %l = arith.maximumf %r, %minus_one : f32
        %y = arith.minimumf %l, %one : f32
    """

    takes = (TILES,)
    target: Target

    def apply(self, unit: Unit) -> list[Unit]:
        if isinstance(unit, TileKernel):
            return [replace(unit, body=self._expand(unit.body))]
        return [unit]

    def _expand(self, body: Body) -> Body:
        steps: list[TileOp | Loop] = []
        earlier: list[TileOp] = []
        for step in body:
            if isinstance(step, Loop):
                steps.append(replace(step, body=self._expand(step.body)))
                earlier = []  # the loop may have changed what they read or wrote
            else:
                native, known = self.target.native_math, at_most_zero(step, earlier)
                steps.append(step.map_values(partial(expand, native=native, at_most_zero=known)))
                earlier.append(step)
        return tuple(steps)
