"""Runs native kernels with every buffer against pages that can be neither read nor written."""

import ctypes
import mmap
from contextlib import contextmanager
from functools import partialmethod
from unittest import mock

import numpy as np

from npucc.runtime.cpu.executor import CpuExecutor
from npucc.runtime.executors import Executor
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import bytes_at
from npucc.runtime.plan import ALIGNMENT

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
_POISON = 0xFF  # a NaN in every float type


@contextmanager
def fenced_kernels(aligned=False):
    """Every call first runs launch by launch between fences, and then as it does for users.

    Results end right at a fence, unless they are kept `aligned` as stores past the caches need.
    """
    bind = CpuExecutor.bind

    def bind_both(executor, layout, address_of):
        fenced, plain = (
            Executor.bind(executor, layout, address_of),
            bind(executor, layout, address_of),
        )
        plan = executor.plan

        def run(*arguments):
            written = [
                bytes_at(address_of(x), layout.nbytes[buffer])
                for buffer, x in zip(plan.inputs, arguments)
                if buffer in plan.outputs
            ]
            before = [memory.copy() for memory in written]
            fenced(*arguments)
            for memory, data in zip(written, before):
                memory[:] = data
            plain(*arguments)

        return run

    with mock.patch.multiple(CpuExecutor, bind=bind_both, launch=partialmethod(_launch, aligned)):
        yield


def _launch(executor, aligned, kernel, buffers, sizes):
    values, properties = Evaluator(sizes), executor.plan.kernels[kernel].properties
    operands = len(executor.plan.kernels[kernel].reads)
    launch = next(each for each in executor.plan.launches if each.kernel == kernel)
    tied = {launch.operands.index(operand) for _, operand in launch.ties}
    scratch = np.full(values[properties["scratch_bytes"]], _POISON, np.uint8)
    for result in buffers[operands:]:
        result.fill(_POISON)
    for at_end in (False, True):
        steps = [1] * operands + [ALIGNMENT if aligned else 1] * (len(buffers) - operands)
        copies = [_fenced(each, at_end, step) for each, step in zip(buffers, steps)]
        room = _fenced(scratch, at_end, 1)
        addresses = np.array([each.ctypes.data for each in copies], np.uint64)
        numbers = np.array(sizes, np.int64)
        tiles = values[properties["tiles"]]
        run = _KERNEL(executor.entries[kernel])
        run(addresses.ctypes.data, numbers.ctypes.data, 0, tiles, room.ctypes.data)
        for n in set(range(operands)) - tied:
            assert np.array_equal(buffers[n], copies[n]), "a kernel wrote to an operand"
    for n in (*tied, *range(operands, len(buffers))):
        buffers[n][:] = copies[n]


def _fenced(data, at_end, step):
    page = mmap.PAGESIZE
    length = -(-data.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for fence in (memory, memory[page + length :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    start = page + (length - data.nbytes) // step * step * at_end
    copy = memory[start : start + data.nbytes]
    copy[:] = data
    return copy
