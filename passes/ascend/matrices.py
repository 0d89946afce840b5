"""A contraction seen as a batch of matrix products, which is all that the cube unit computes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from npucc.dialects.index import ZERO, Index, product
from npucc.dialects.stage import Stage


@dataclass(frozen=True)
class Roles:
    """The result's rows and columns and the summed depth, each a run of axes, fastest first.

    The left operand has the rows and the right one the columns. Every other axis is a batch.
    """

    stage: Stage
    left: int
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]

    @staticmethod
    def of(stage: Stage, used: Sequence[Collection[int]]) -> Roles | None:
        """Given the axes that each operand uses. Columns must be adjacent in the result."""
        address, rank = stage.write.address, stage.result.rank
        own = [[p for p in used[n] if p < rank and p not in used[1 - n]] for n in (0, 1)]
        for left in (0, 1):
            rows, columns = (first_run(stage, address, own[n]) for n in (left, 1 - left))
            if rows and columns and address.stride(columns[0]) == 1:
                depth = [p for p in range(rank, len(stage.extents)) if stage.extents[p] != 1]
                return Roles(stage, left, rows, columns, tuple(depth))
        return None

    def extent(self, run: Sequence[int]) -> Index:
        return product(self.stage.extents[position] for position in run)

    def is_matrix(self, address: Index, across: Sequence[int], depth: Sequence[int]) -> bool:
        """Whether `address` steps evenly along both runs, by one element along either."""
        runs = across, depth
        if address.quotients or any(first_run(self.stage, address, r) != tuple(r) for r in runs):
            return False
        steps = [address.stride(run[0]) or ZERO for run in runs]
        return 1 in steps and all(step.nonnegative and step != 0 for step in steps)


def fastest_first(address: Index, axes: Collection[int]) -> list[int]:
    return sorted(axes, key=lambda position: ((address.stride(position) or ZERO).hint, -position))


def first_run(stage: Stage, address: Index, axes: Collection[int]) -> tuple[int, ...]:
    """The fastest of `axes`, and those that carry on from it as if they were one axis."""
    run: list[int] = []
    for position in fastest_first(address, axes):
        step = address.stride(run[-1]) or ZERO if run else ZERO
        if not run or address.stride(position) == step * stage.extents[run[-1]]:
            run.append(position)
    return tuple(run)
