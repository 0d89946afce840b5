"""Which stages may share a kernel with a tied one, and how that kernel sees the tied memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, ZERO, Index, axes_of, axis
from npucc.dialects.rules import is_element
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, Tensor


def waits(graph: Graph) -> dict[Tensor, list[Tensor]]:
    """What must be made first. Writes and checks keep their order, and old values are read."""
    found: dict[Tensor, list[Tensor]] = defaultdict(list)
    checks, writes = list[Tensor](), list[Tensor]()
    for stage in graph.stages if graph.ties else ():
        if (old := stage.tied) is not None:
            readers = (each.result for each in graph.consumers[old] if each is not stage)
            found[stage.result] = [*checks, *readers]
            writes.append(stage.result)
        elif stage.may_fail:
            found[stage.result] = list(writes)
            checks.append(stage.result)
    return found


def refusal(members: Mapping[Stage, Sequence[int]]) -> str | None:
    """Why a tile of these stages, each with its shared axes, could not safely write in place."""
    kinds = {stage.kind for stage in members}
    for writer in members:
        if (old := writer.tied) is None:
            continue
        if writer.is_update:
            return "an update walks only a part of its result"
        if any(stage.may_fail for stage in members):
            return "a check could fail after a write"
        readers = [stage for stage in members if any(a.tensor is old for a in stage.reads)]
        if readers and Kind.CONTRACT in kinds:
            return "a product may compute a block twice"
        sources = Graph((), tuple(members), ()).sources_of([writer])
        for stage in readers:
            in_step = (stage.extents, members[stage]) == (writer.extents, members[writer])
            reads = (n for n in stage.nodes if n.op == "read" and n.detail.tensor is old)
            if not (in_step and all(is_element(n, old, writer.own_address) for n in reads)):
                return "a tile would read what another has overwritten"
            if stage.result not in sources and kinds != {Kind.MAP}:
                return "a schedule could put a read after the write"
    return None


def on_its_part(update: Stage) -> tuple[Stage, Index | None]:
    """An update as a stage on just the slice that it changes, and where in memory that starts."""
    slices, whole = update.slices, update.result
    if not slices or (len(slices) == len(update.along) and update.own_address is None):
        return update, None
    shape, strides, axes = list(whole.shape), list(whole.layout), {}
    for dim, index in slices.items():
        shape[dim] = ONE
        for position in index.axes:
            shape[dim] = update.extents[position]
            strides[dim] *= index.stride(position) or ONE
            axes[position] = axis(dim, shape[dim])
    origin = dict.fromkeys(axes, ZERO)
    offset = whole.address(slices.get(dim, ZERO).substitute(origin) for dim in range(whole.rank))
    others = [n for n in range(whole.rank, len(update.extents)) if n not in axes]
    reduced = tuple(update.extents[position] for position in others)
    axes |= zip(others, axes_of(reduced, whole.rank))

    initial, value, *positions = update.substitute(axes).values
    part = Tensor(tuple(shape), whole.dtype, tuple(strides))
    data = {dim: at for dim, at in zip(update.along, positions) if dim not in slices}
    if not data:
        values = (update.combiner.combine(initial, value),)
        return Stage(Kind.MAP, part, values, origins=update.origins, tied=update.tied), offset
    update = replace(update, values=(initial, value, *data.values()), along=tuple(data))
    return replace(update, result=part, reduced=reduced), offset


def with_tied_inputs(kernel: Graph) -> Graph:
    """The kernel with each tied input of its result's type. Only own elements are read of it."""
    for new, old in kernel.ties.items():
        view = replace(new)
        stages = tuple(_reading(stage, old, view) for stage in kernel.stages)
        inputs = tuple(view if tensor is old else tensor for tensor in kernel.inputs)
        kernel = replace(kernel, inputs=inputs, stages=stages)
    return kernel


def _reading(stage: Stage, old: Tensor, view: Tensor) -> Stage:
    if old not in stage.operands:
        return stage
    own = Access(view, stage.axes[: view.rank])
    stage = stage.map_accesses(lambda access: own if access.tensor is old else access)
    return replace(stage, tied=view) if stage.tied is old else stage
