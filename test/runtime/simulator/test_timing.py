"""The time model: against a card, against the interpreter's traffic, and rule by rule."""

import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.dialects.ascend.chip import DMA_LATENCY, FLAG_LATENCY, MemorySpace
from npucc.runtime.simulator.costs import Cost, Place, Traffic, cost_of
from npucc.runtime.simulator.executor import SimulatedKernel
from npucc.runtime.simulator.interpreter import Interpreter
from npucc.runtime.simulator.pipes import schedule
from npucc.runtime.simulator.tracing import Step, Switch
from npucc.tools.call_memory import CallMemory
from npucc.tools.profiling import profile

# CANN's bfloat16 additions and products of so many elements on a 910B4-1, in microseconds. Huawei's
# MindStudio team measured them, and ships them in msopmodeling 1.0.9 (MulanPSL-2.0).
ON_A_CARD = {512: 1.3, 16_384: 2.4, 262_144: 3.2, 2**21: 11.9, 2**22: 21.0, 2**24: 93.6}


def profiled(function, *args, target="ascend910b"):
    return profile(npucc.compile(function, args, target=target), args)


def test_plain_ops_take_about_as_long_as_on_a_card():
    ratios = []
    for elements, measured in ON_A_CARD.items():
        x = torch.zeros(elements, dtype=torch.bfloat16)
        estimate = profiled(lambda a, b: a + b, x, x.clone(), target="ascend910b4-1")
        ratios.append(measured / estimate.microseconds)
    assert all(1 / 1.6 < ratio < 1.6 for ratio in ratios)
    assert 0.8 < statistics.geometric_mean(ratios) < 1.25


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: (a @ b).relu(), [(130, 300), (300, 77)]),
        (lambda x: F.max_pool2d(x, 3, 2, 1), [(50, 13, 13)]),
        (lambda x: x.t().softmax(1), [(301, 53)]),
    ],
)
def test_the_trace_moves_the_bytes_that_the_interpreter_does(function, shapes):
    args = [torch.ones(shape) for shape in shapes]
    program = npucc.compile(function, args, target="ascend910b")
    memory = CallMemory(program, args, {})
    for each in profile(program, args).launches:
        kernel, ours = program.plan.kernels[each.launch.kernel], each.measurement
        ran = SimulatedKernel(kernel).run(memory.buffers(each.launch), memory.layout.sizes)
        assert (ours.bytes_read, ours.bytes_written) == (ran.bytes_read, ran.bytes_written)
        assert ours.roofline < ours.microseconds
        assert max(event.start + event.duration for event in ours.events) < ours.microseconds


def test_profiling_runs_no_kernel(monkeypatch):
    monkeypatch.delattr(Interpreter, "run")
    x = torch.zeros(2048, 2048)
    product = profiled(torch.mm, x, x.clone()).as_json()["kernels"][-1]
    assert product["multiply_adds"] >= 2048**3
    at_peak = 2048**3 / (16 * 16 * 8 / 2) / 24 / 1800
    assert at_peak <= product["roofline_microseconds"] < product["microseconds"]
    assert product["limit"] == "cube"


def test_the_estimate_follows_dynamic_sizes():
    rows = {0: torch.export.Dim("rows")}
    program = npucc.compile(
        lambda x: x.exp(), (torch.ones(64, 100),), target="ascend910b", dynamic_shapes=(rows,)
    )
    small, large = (profile(program, (torch.ones(n, 100),)).launches[0] for n in (3, 30_000))
    assert (small.moved_bytes, large.moved_bytes) == (3 * 800, 30_000 * 800)
    assert small.measurement.microseconds < 2 < 24e6 / 1.7e6 < large.measurement.microseconds


@pytest.mark.parametrize(("target", "fits"), [("ascend910b4-1", True), ("ascend910b4", False)])
def test_l2_keeps_what_the_launch_before_touched_if_it_fits(target, fits):
    """The chips differ only in that: 168 MiB or 96. Each launch reads 128 MiB."""
    x = torch.empty(32, 2**20)

    def in_turn(x):
        tops = x.amax(0)
        return tops, (x.view(-1, 512) - tops[:512]).amax(1)

    launches = profiled(in_turn, x, target=target).launches
    first, second = (each.measurement for each in launches)
    assert first.roofline > x.nbytes / 1.06e6
    assert (second.roofline < x.nbytes / 2e6) == fits


def place(space, element, *sizes, pitch=None):
    return Place(0, space, element, sizes, (pitch or sizes[-1], 1)[-len(sizes) :])


def product_cost(element, m, k, n, rows=None):
    rows = rows or m
    tiles = place(MemorySpace.L1, element, rows, k), place(MemorySpace.L1, element, k, n)
    sums = place(MemorySpace.ACCUMULATOR, "f32", rows, n)
    return cost_of("ascend.matmul", {"transposed": [False] * 2}, [*tiles, sums], (m, k, n))


def test_the_cube_waits_for_its_first_pass_and_for_slow_feeds():
    steps, first_pass = 8 * 16 * 16, 64 * 2 * (128 / 256 + 256 / 128) + 2 * 26
    assert product_cost("f16", 128, 256, 256).cycles == steps + first_pass
    assert product_cost("f32", 128, 256, 256).peak_cycles == 4 * steps
    assert product_cost("i8", 128, 256, 256).peak_cycles == steps / 2
    assert product_cost("f16", 16, 256, 256).pipe == "feed"
    assert product_cost("f16", 1, 256, 256, rows=128).cycles == steps + first_pass


def test_an_op_costs_the_instructions_that_the_library_issues():
    def cycles(op, *places, **options):
        return cost_of(f"ascend.{op}", options, places, ()).cycles

    flat, narrow = (
        place(MemorySpace.UNIFIED, "f32", 80, 8),
        place(MemorySpace.UNIFIED, "f32", 80, 8, pitch=16),
    )
    assert cycles("unary", flat, flat, function="exp") == 28 + 10 * 2
    assert cycles("unary", narrow, narrow, function="exp") == 28 + 80 * 2
    # Two halvings take rows of 256 down to a repeat, and one instruction sums those.
    rows, sums = place(MemorySpace.UNIFIED, "f32", 4, 256), place(MemorySpace.UNIFIED, "f32", 4, 1)
    halvings = (23 + 14 + 8 * 1.33) + (23 + 4 * 1.33)
    assert cycles("reduce", rows, sums, function="sum", dim=1) == pytest.approx(halvings + 32 + 28)


def test_short_runs_in_global_memory_move_whole_sectors():
    def moved(pitch):
        places = (
            place(MemorySpace.GLOBAL, "f32", 10, 8, pitch=pitch),
            place(MemorySpace.UNIFIED, "f32", 10, 8),
        )
        return cost_of("ascend.load", {}, places, ()).transfer.padded_bytes

    assert (moved(8), moved(1000)) == (384, 10 * 128)


def test_flags_order_the_cube_and_vector_cores_on_one_argument():
    def dma(pipe, argument, tile):
        ends = ((argument,), (tile,))[:: 1 if pipe == "load" else -1]
        return Step(pipe, Cost(pipe, transfer=Traffic(argument, MemorySpace.UNIFIED, 0, 0)), *ends)

    def starts(*trace):
        return np.array([start for _, _, start, _ in schedule(trace, dict.fromkeys(trace, 100))])

    write, same, other = dma("store", 0, 10), dma("load", 0, 11), dma("load", 1, 12)
    ready = 100 + DMA_LATENCY + FLAG_LATENCY
    assert starts(write, Switch(1), same, Switch(2), same).tolist() == [0, ready, ready]
    assert starts(write, Switch(1), other, Switch(2), other).tolist() == [0, 0, 0]
    assert starts(Switch(1), same, Switch(0), write).tolist() == [0, ready]
    # The wait is the scalar unit's, so it also holds up what has nothing to do with the flag.
    assert starts(write, Switch(1), same, dma("store", 2, 13))[-1] > ready
