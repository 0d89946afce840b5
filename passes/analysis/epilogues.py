"""The pointwise work after a product, and whether the kernel that follows should do it."""

from __future__ import annotations

from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.finishes import finish_of
from npucc.passes.analysis.roles import product_of
from npucc.passes.analysis.softmax import weights_of

_LONGEST = 8  # maps


def epilogue_of(product: Stage, graph: Graph) -> list[Stage]:
    """The maps that follow it, and read each of its sums or of their own results in its place."""
    found = [product]
    for stage in found:
        for reader in graph.consumers[stage.result]:
            reads = (access for access in reader.reads if access.tensor is stage.result)
            in_place = reader.extents == stage.result.shape and all(x == stage.write for x in reads)
            is_map = reader.kind is Kind.MAP and not reader.along and reader not in found
            found += [reader] * (is_map and in_place and len(found) <= _LONGEST)
    return found[1:]


def is_one_round(product: Stage, unit: MatrixUnit, target: Target) -> bool:
    """Whether the unit has cores of its own, which hold all the sums at once.

    Vector work then has no other tile's product to overlap with.
    """
    core, room = target.kind(unit.core), target.memory(unit.sums_in).capacity
    return core != target.core and product.result.volume.hint * unit.sums.bytes <= core.count * room


def taker_of(product: Stage, graph: Graph, target: Target) -> Stage | None:
    """A later stage of the vector cores that had better do the product's epilogue too.

    Such a stage needs a launch anyway. The product's own then starts only the matrix cores.
    """
    if product.kind is not Kind.CONTRACT or len(target.kinds) == 1:
        return None
    if (found := product_of(product, target)) is None or found[0].batch:
        return None
    (roles, unit), epilogue = found, epilogue_of(product, graph)
    if (source := graph.producers.get(roles.right.tensor)) and source.along:
        return None  # the vector cores unpack its weights
    if not epilogue or not is_one_round(product, unit, target):
        return None
    if any(weights_of(stage, graph.producers) for stage in epilogue):
        return None  # attention streams through one kernel
    if len(epilogue) == 1 and finish_of(epilogue[0], product.write, roles, unit):
        return None
    for stage in epilogue:
        readers = [each for each in graph.consumers[stage.result] if each not in epilogue]
        for reader in readers:
            if _takes_rows(reader, stage, roles.vector) or (readers == [reader] and copies(reader)):
                return reader
    return None


def copies(stage: Stage) -> bool:
    """Whether it is a map with one read, which has about as many elements as what it reads."""
    if stage.kind is not Kind.MAP or len(stage.reads) != 1 or stage.reads[0].lookups:
        return False
    return stage.volume.hint < 2 * stage.operands[0].volume.hint


def _takes_rows(reader: Stage, source: Stage, columns: int) -> bool:
    """Whether it works on whole rows, as a norm or a rotation does."""
    own = (
        {*reader.along}
        if reader.kind is Kind.MAP
        else {*range(reader.result.rank, len(reader.extents))}
    )
    reads = (access for access in reader.reads if access.tensor is source.result)
    is_vector = reader.kind in (Kind.MAP, Kind.REDUCE) and len(reader.reduced) <= 1
    return is_vector and all(
        [dim for dim, at in enumerate(access.indices) if at.axes & own] == [columns]
        for access in reads
    )
