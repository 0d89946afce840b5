"""Turns a fused graph into the runtime's plan, compiling its kernels on the way."""

from collections.abc import Sequence
from dataclasses import replace

from npucc import progress
from npucc.compiler import cache
from npucc.compiler.linking import Linked
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, product, total
from npucc.dialects.stage import Combiner
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.backend import KernelCode
from npucc.passes.memory.arena import plan_arena
from npucc.passes.pipeline import compile_kernel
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
    graph, controls = linked.graph, list(all_of(linked.controls))
    tests = [(linked.predicates[each.predicate], each.tested_at - 1) for each in controls]
    loops = [range(each.start, each.end) for each in controls if each.kind == "while"]
    arena = plan_arena(graph, tests, loops)
    homes: dict[Tensor, Tensor] = {}  # for each tied result, the tensor that holds it
    for launch in graph.launches:
        homes |= {new: homes.get(old, old) for new, old in launch.ties.items()}
    outputs = [homes.get(tensor, tensor) for tensor in graph.outputs]
    tensors = dict.fromkeys((*graph.inputs, *outputs, *arena, *homes))
    buffer_at = {tensor: position for position, tensor in enumerate(tensors)}
    parts = [InputPart(buffer_at[tensor], buffer_at[home], 0) for tensor, home in homes.items()]
    kernel_at = {kernel: position for position, kernel in enumerate(graph.kernels)}

    def positions(some: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(buffer_at[tensor] for tensor in some)

    def planned(control: Control) -> Control:
        first, second = (tuple(map(planned, x)) for x in (control.in_first, control.in_second))
        predicate = buffer_at[linked.predicates[control.predicate]]
        return replace(control, predicate=predicate, in_first=first, in_second=second)

    launches = []
    for launch in graph.launches:
        origins = tuple(
            SourceOp.at(each.op, each.module, each.file, each.line) for each in launch.origins
        )
        operands, ties = list(positions(launch.operands)), []
        for new, old in launch.ties.items():
            number = launch.operands.index(old)
            if launch.offset is not None:
                operands[number] = buffer_at[replace(launch.kernel.inputs[number])] = len(buffer_at)
                offset = _expression(launch.offset * old.dtype.bytes)
                parts.append(InputPart(operands[number], buffer_at[homes[new]], offset))
            ties.append((buffer_at[new], operands[number]))
        kernel, results = kernel_at[launch.kernel], positions(launch.results)
        launches.append(PlannedLaunch(kernel, tuple(operands), results, origins, tuple(ties)))
    binaries = [_code(each, target) for each in progress.counted(graph.kernels, "kernels")]
    features = (*target.features, *sorted({name for each in binaries for name in each.features}))
    return Plan(
        target=target.backend,
        sizes=tuple(sizes),
        buffers=tuple(map(buffer_of, buffer_at)),
        inputs=positions(graph.inputs),
        outputs=positions(outputs),
        constants=(),
        arena=tuple(Slot(buffer_at[tensor], positions(below)) for tensor, below in arena.items()),
        kernels=tuple(map(_kernel, graph.kernels, binaries)),
        launches=tuple(launches),
        machine=Machine(target.architecture, features) if target.architecture else None,
        spare_bytes=target.spare_bytes,
        parts=tuple(parts),
        controls=tuple(map(planned, linked.controls)),
    )


def _code(kernel: Graph, target: Target) -> KernelCode:
    return cache.remembered(
        "kernel", target, lambda: kernel.fingerprint, lambda: compile_kernel(kernel, target)
    )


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


def _kernel(kernel: Graph, binary: KernelCode) -> CompiledKernel:
    properties = {
        name: _expression(value) if isinstance(value, Index) else value
        for name, value in binary.properties.items()
    }
    reads = tuple(_bytes_read(kernel, tensor) for tensor in kernel.inputs)
    tied_bytes = total(kernel.producers[tensor].stored_bytes for tensor in kernel.ties)
    return CompiledKernel(kernel.name, binary.files, properties, reads, _expression(tied_bytes))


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
