"""The sums of one of a contraction's operands over the depth, which correct for a zero point."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.index import axes_of, product
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor


def operand_sums(stage: Stage, operand: Scalar, made: list[Stage]) -> Scalar:
    """For each of the stage's results, the sum of a value of one operand over its points.

    The stages that this takes are added to `made`.
    """
    rank = stage.result.rank
    depth = list(range(rank, len(stage.extents)))
    bounded = {position for condition in stage.where for position in condition.axes}
    if operand.op == "read" and (stage.where or len(operand.detail.axes) > len(operand.indices)):
        operand, summed = _sums_of_dims(stage, operand, {*depth} - bounded, made)
        depth = [position for position in depth if position not in summed]
    used = bounded | scalar.axes_used(scalar.walk(operand))
    repeats = product(stage.extents[position] for position in depth if position not in used)
    kept, depth = sorted(n for n in used if n < rank), [n for n in depth if n in used]
    if depth or stage.where:
        shape, reduced = (tuple(stage.extents[n] for n in axes) for axes in (kept, depth))
        sums = replace(stage, kind=Kind.REDUCE, values=(operand,))
        sums = sums.substitute(dict(zip((*kept, *depth), axes_of((*shape, *reduced)))))
        made.append(replace(sums, result=Tensor(shape, operand.dtype), reduced=reduced))
        operand = scalar.read(made[-1].result, [stage.axes[position] for position in kept])
    return operand * scalar.index_value(repeats, operand.dtype)


def _sums_of_dims(
    stage: Stage, read: Scalar, free: set[int], made: list[Stage]
) -> tuple[Scalar, set[int | None]]:
    """Sum the dims that a `free` axis walks by itself, such as channels, once for all windows."""
    tensor, indices = read.detail.tensor, read.detail.indices
    uses = Counter(position for index in indices for position in index.axes)
    whole = {stage.axes[n]: stage.extents[n] for n in free if uses[n] == 1}
    summed = [dim for dim, index in enumerate(indices) if whole.get(index) == tensor.shape[dim]]
    if not summed:
        return read, set()
    kept = [dim for dim in range(tensor.rank) if dim not in summed]
    shape, reduced = (tuple(tensor.shape[dim] for dim in dims) for dims in (kept, summed))
    at = dict(zip((*kept, *summed), axes_of((*shape, *reduced))))
    value = scalar.read(tensor, [at[dim] for dim in range(tensor.rank)])
    result = Tensor(shape, read.dtype)
    made.append(Stage(Kind.REDUCE, result, (value,), reduced, origins=stage.origins))
    return scalar.read(result, [indices[n] for n in kept]), {indices[n].as_axis for n in summed}
