"""Which block takes which tile of a kernel's grid, and when."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects.index import ZERO, Index, product, unflatten
from npucc.dialects.tile import Loop, TileKernel
from npucc.passes.ascend.builder import Builder, Number


@dataclass(frozen=True)
class Deal:
    """Tiles stand in a line, of which block `b` takes the places `b`, `b + blocks` and so on."""

    grid: tuple[Index, ...]
    blocks: int
    slopes: dict[int, int]
    """The axes along which tiles get longer (1) or shorter (-1), as under a causal mask."""

    @staticmethod
    def of(kernel: TileKernel, cores: int) -> Deal:
        """No more blocks than its rounds need: they start sooner, and share HBM to the end."""
        loops = (each for each in kernel.body if isinstance(each, Loop))
        slopes = {
            position: 1 if step.nonnegative else -1
            for loop in loops
            for bound in loop.where
            for position in range(len(kernel.grid))
            if (step := bound.stride(position) or ZERO) != 0
        }
        tiles = product(kernel.grid).constant
        if tiles and (tiles <= cores or not slopes):
            cores = -(-tiles // -(-tiles // cores))
        return Deal(kernel.grid, cores, slopes)

    def number(self, builder: Builder, place: Number) -> Number:
        """Every other whole round goes backwards, so that no block always has its longest tile."""
        if not self.slopes:
            return place
        arith, whole = builder.arith, builder.index(product(self.grid) // self.blocks)
        turn = arith("floordivsi", place, self.blocks)
        is_odd = arith("subi", turn, arith("muli", arith("floordivsi", turn, 2), 2))
        backwards = arith("minsi", is_odd, arith("maxsi", arith("subi", whole, turn), 0))
        block = arith("subi", place, arith("muli", turn, self.blocks))
        mirror = arith("subi", self.blocks - 1, arith("muli", block, 2))
        return arith("addi", place, arith("muli", backwards, mirror))

    def point(self, number: Index) -> list[Index]:
        """The longest tiles come first, so that each round's are alike and the last are short."""
        order = sorted(range(len(self.grid)), key=lambda position: position not in self.slopes)
        found = dict(zip(order, unflatten(number, [self.grid[position] for position in order])))
        return [self._turned(position, found[position]) for position in range(len(self.grid))]

    def _turned(self, position: int, at: Index) -> Index:
        return self.grid[position] - 1 - at if self.slopes.get(position) == 1 else at
