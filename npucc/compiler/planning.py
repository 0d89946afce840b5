"""Turns a fused graph into the runtime's plan, compiling its kernels on the way."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from npucc import progress
from npucc.compiler import cache
from npucc.compiler.linking import Linked
from npucc.dialects.context import context
from npucc.dialects.graph import Graph, Launch
from npucc.dialects.index import Index, product, total
from npucc.dialects.stage import Combiner
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.backend import KernelCode, backend_of
from npucc.passes.memory.arena import plan_arena
from npucc.passes.pipeline import compile_kernel
from npucc.passes.schedule.bundles import Bundle, arguments_of
from npucc.runtime.control import Control, all_of
from npucc.runtime.expressions import Expression
from npucc.runtime.plan import (
    CompiledKernel,
    DynamicSize,
    GlobalBuffer,
    InputPart,
    Machine,
    Plan,
    PlannedLaunch,
    Slot,
    SourceOp,
)


def plan_of(linked: Linked, target: Target, sizes: Sequence[DynamicSize]) -> Plan:
    bundles, controls = linked.bundles, list(all_of(linked.controls))
    tests = [(linked.predicates[each.predicate], each.tested_at - 1) for each in controls]
    loops = [range(each.start, each.end) for each in controls if each.kind == "while"]
    homes: dict[Tensor, Tensor] = {}  # for each tied result, the tensor that holds it
    for bundle in bundles:
        homes |= {new: homes.get(old, old) for new, old in bundle.ties.items()}
    arena = plan_arena(bundles, (*linked.inputs, *linked.outputs, *homes), tests, loops)
    outputs = [homes.get(tensor, tensor) for tensor in linked.outputs]
    tensors = dict.fromkeys((*linked.inputs, *outputs, *arena, *homes))
    buffer_at = {tensor: position for position, tensor in enumerate(tensors)}
    parts = [InputPart(buffer_at[tensor], buffer_at[home], 0) for tensor, home in homes.items()]
    kernel_at = {x: n for n, x in enumerate(dict.fromkeys(each.kernels for each in bundles))}

    def positions(some: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(buffer_at[tensor] for tensor in some)

    def planned(control: Control) -> Control:
        first, second = (tuple(map(planned, x)) for x in (control.in_first, control.in_second))
        predicate = buffer_at[linked.predicates[control.predicate]]
        return replace(control, predicate=predicate, in_first=first, in_second=second)

    def operands_of(launch: Launch) -> tuple[int, ...]:
        """With an offset, what it writes is a part of the tensor."""
        operands = list(positions(launch.operands))
        if launch.offset is None:
            return tuple(operands)
        for new, old in launch.ties.items():
            number = launch.operands.index(old)
            operands[number] = buffer_at[replace(launch.kernel.inputs[number])] = len(buffer_at)
            offset = _expression(launch.offset * old.dtype.bytes)
            parts.append(InputPart(operands[number], buffer_at[homes[new]], offset))
        return tuple(operands)

    def launched(bundle: Bundle) -> PlannedLaunch:
        operands, results, ties = list[int](), list[int](), list[tuple[int, int]]()
        for launch in bundle.members:
            operands += (own := operands_of(launch))
            results += positions(launch.results)
            ties += ((buffer_at[x], own[launch.operands.index(y)]) for x, y in launch.ties.items())
        origins = dict.fromkeys(origin for launch in bundle.members for origin in launch.origins)
        ops = tuple(SourceOp.at(each.op, each.module, each.file, each.line) for each in origins)
        kernel = kernel_at[bundle.kernels]
        return PlannedLaunch(kernel, tuple(operands), tuple(results), ops, tuple(ties))

    launches = tuple(map(launched, bundles))
    distinct = list(dict.fromkeys(kernel for each in kernel_at for kernel in each))
    codes = {kernel: _code(kernel, target) for kernel in progress.counted(distinct, "kernels")}
    binaries = [_joined(kernels, codes, target) for kernels in kernel_at]
    features = (*target.features, *sorted({name for each in binaries for name in each.features}))
    return Plan(
        target=target.backend,
        sizes=tuple(sizes),
        buffers=tuple(map(buffer_of, buffer_at)),
        inputs=positions(linked.inputs),
        outputs=positions(outputs),
        constants=(),
        arena=tuple(Slot(buffer_at[tensor], positions(below)) for tensor, below in arena.items()),
        kernels=tuple(map(_kernel, itertools.count(), kernel_at, binaries)),
        launches=launches,
        machine=Machine(target.architecture, features) if target.architecture else None,
        spare_bytes=target.spare_bytes,
        parts=tuple(parts),
        controls=tuple(map(planned, linked.controls)),
    )


def _code(kernel: Graph, target: Target) -> KernelCode:
    return cache.remembered(
        "kernel", target, lambda: kernel.fingerprint, lambda: compile_kernel(kernel, target)
    )


def _joined(
    kernels: Sequence[Graph], codes: Mapping[Graph, KernelCode], target: Target
) -> KernelCode:
    if len(kernels) == 1:
        return codes[kernels[0]]
    with context():
        members = [codes[kernel] for kernel in kernels]
        return backend_of(target).bundle(members, arguments_of(kernels), target)


def buffer_of(tensor: Tensor) -> GlobalBuffer:
    nbytes = _expression(tensor.span * tensor.dtype.bytes)
    if tensor.volume.constant is None:
        nbytes = f"{nbytes} if {tensor.volume} > 0 else 0"
    elif tensor.volume == 0:
        nbytes = 0
    shape, strides = (tuple(map(_expression, each)) for each in (tensor.shape, tensor.layout))
    return GlobalBuffer(tensor.name or "", tensor.dtype.value, shape, strides, nbytes)


def _expression(index: Index) -> Expression:
    return str(index) if index.constant is None else index.constant


def _kernel(number: int, kernels: Sequence[Graph], binary: KernelCode) -> CompiledKernel:
    properties = {
        name: _expression(value) if isinstance(value, Index) else value
        for name, value in binary.properties.items()
    }
    reads = tuple(_bytes_read(kernel, tensor) for kernel in kernels for tensor in kernel.inputs)
    tied_bytes = total(x.producers[tensor].stored_bytes for x in kernels for tensor in x.ties)
    name = kernels[0].name if len(kernels) == 1 else f"bundle_{number}"
    return CompiledKernel(name, binary.files, properties, reads, _expression(tied_bytes))


def _bytes_read(kernel: Graph, operand: Tensor) -> Expression:
    """At most one element for each point that a read varies over, which bounds a gather."""
    if (stage := kernel.stages[0]).is_update and operand is stage.tied:
        return 0 if stage.combiner is Combiner.SET else _expression(stage.stored_bytes)
    elements = total(
        product(stage.extents if read.lookups else (stage.extents[axis] for axis in read.axes))
        for stage in kernel.consumers.get(operand, ())
        for read in stage.reads
        if read.tensor is operand
    )
    return _expression(elements * operand.dtype.bytes)
