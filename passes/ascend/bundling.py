"""Joins vector kernels into one function, in which every core does its share of each in turn."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from npucc.dialects.ascend import ops
from npucc.passes.ascend.builder import Builder, Number


def joined(
    name: str, functions: Sequence[ir.OpView], arguments: Sequence[Sequence[int]], most_cores: int
) -> ir.Module:
    """Each kernel starts on the core after the last one's, so small ones run side by side.

    `arguments` has the positions of each one's buffers among those of the whole.
    """
    module = ir.Module.create()
    builder = Builder(module, name)
    types = {
        position: argument.type
        for function, positions in zip(functions, arguments, strict=True)
        for position, argument in zip(positions, function.arguments)
    }
    buffers = [builder.add_argument(types[position]) for position in range(len(types))]
    needed = [function.attributes["ascend.cores"].value for function in functions]
    cores, first = min(sum(needed), most_cores), 0
    for function, positions, count in zip(functions, arguments, needed):
        if first:
            builder.emit("ascend.barrier")
        shifted = builder.arith("addi", builder.core(), -first % cores)
        lap = builder.arith("muli", builder.arith("floordivsi", shifted, cores), cores)
        core = builder.arith("subi", shifted, lap)
        sizes = (
            builder.size_argument(x.value) for x in function.attributes["ascend.size_arguments"]
        )
        given = [*(buffers[position] for position in positions), *sizes]
        with builder.when([builder.arith("subi", count - 1, core)]):
            _inline(builder, function, given, core)
        first += count
    builder.finish("vector", cores)
    return module


def _inline(builder: Builder, function: ir.OpView, given: Sequence[ir.Value], core: Number) -> None:
    number = builder.emit("arith.index_cast", core, result=ir.IntegerType.get_signless(64))
    copy = function.operation.clone(ip=False)
    body = copy.regions[0].blocks[0]
    for argument, value in zip(body.arguments, given, strict=True):
        argument.replace_all_uses_with(value)
    for op in list(body.operations)[:-1]:
        if isinstance(op, ops.CoreId):
            op.result.replace_all_uses_with(number)
        else:
            builder.adopt(op)
    copy.erase()
