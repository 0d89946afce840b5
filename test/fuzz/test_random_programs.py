"""A seeded run of the differential tester, the cases that it has found, and tests of the tester."""

from dataclasses import replace

import pytest
import torch

from fuzz import reference
from fuzz.campaign import Campaign
from fuzz.cases import Case, Input
from fuzz.shrinking import shrink

WIDE = "cpu,vector_bytes=64,registers=32,cores=2"


def case(line, *shapes, **settings):
    """Each of `shapes` is one input's in each call."""
    inputs = tuple(Input(f"x{n}", "f32", each) for n, each in enumerate(shapes))
    return Case(inputs, (f"v0 = {line}",), ("v0",), **({"threads": 2} | settings))


FOUND = {
    "a load above a loop that a ragged tile never enters": case(
        "F.batch_norm(x0, None, None, training=True)", [(7, 33, 33)]
    ),
    "a write in place under a vector that moves back": case(
        "x0.add_(x1).argmax(1)", [(64, 23)], [(23,)], target=WIDE
    ),
    "a dilated window with as many taps as its row has elements": case(
        "F.max_pool1d(x0, 3, 3, 0, 2, ceil_mode=True)", [(20, 3)]
    ),
    "a fused kernel that no tile makes fit": case(
        "F.conv1d(x0.long()[0] * x0.long()[1] + 1, x1.long(), None, 2, 1, 1, 2).tanh()",
        [(2, 1, 130, 3)],
        [(34, 65, 3)],
        target="ascend910b,scratchpad_bytes=16384",
    ),
    "rounded sums with a dynamic side of their own": case(
        "(x0.half() @ x1.half().mT).float().softmax(-1).half() @ x2.half()",
        [(8, 17), (6, 3)],
        [(257, 17), (257, 3)],
        [(257, 17), (257, 3)],
        target="ascend910b",
        dynamic=True,
        gradients=True,
    ),
    "a column of bytes with gaps, stored at a position": Case(
        (
            Input("x0", "i8", ((16, 2), (5, 64))),
            Input("x1", "i64", ((1,), (1,)), below=(2, 64)),
            Input("x2", "i8", ((16, 1), (5, 1)), gaps=(1,)),
        ),
        ("v0 = x0.index_copy_(1, x1, x2)",),
        ("v0",),
        "ascend910b",
        dynamic=True,
    ),
    "a ragged panel of a product": case("x0 @ x1", [(13, 64)], [(64, 65)], target=WIDE),
    "a product smaller than its example": case(
        "x2 * (x0 @ x1)",
        [(70, 15), (132, 33), (7, 15)],
        [(15, 65), (33, 127), (15, 2)],
        [(70, 65), (132, 127), (7, 2)],
        dynamic=True,
    ),
    "scales that are no weights, beside a ragged panel of levels that are": Case(
        (
            Input("x0", "f32", ((7, 64),)),
            Input("x1", "i8", ((40, 64),), weight=True),
            Input("x2", "f32", ((40, 4),)),
        ),
        ("v0 = F.linear(x0, x1.to(f32) * x2.repeat_interleave(16, -1))",),
        ("v0",),
        WIDE,
        ahead_of_time=True,
    ),
}


@pytest.fixture(scope="module")
def campaign():
    with Campaign() as running:
        yield running


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_random_programs_on_cpus(campaign, first):
    assert not list(filter(None, map(campaign.report, range(first, first + 50))))


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_random_programs_on_the_simulator(campaign, first):
    reports = (campaign.report(seed, simulator=True) for seed in range(first, first + 20))
    assert not list(filter(None, reports))


def test_random_programs_with_dequantized_operands(campaign):
    assert not list(filter(None, (campaign.report(seed, focus="levels") for seed in range(1, 7))))


def test_random_programs_that_sort_or_search(campaign):
    assert not list(filter(None, (campaign.report(seed, focus="orders") for seed in range(12))))


@pytest.mark.parametrize("name", FOUND)
def test_a_case_that_once_failed(campaign, name):
    assert campaign.failure(FOUND[name]) is None


def test_a_crash_is_a_failure_and_the_campaign_goes_on(campaign):
    assert "crashed" in campaign.failure(case("__import__('os').abort()", [(1,)]))
    assert campaign.failure(case("x0 + 1", [(1,)])) is None


@pytest.mark.parametrize("error, passes", [(1e-7, True), (1e-4, False), (torch.nan, False)])
def test_one_wrong_element_is_told_from_rounding(error, passes):
    softmax = case("x0.softmax(-1)", [(5, 9)])
    got = reference.eager(softmax, 0)
    got[0][3, 4] += error
    assert (reference.difference(softmax, 0, got) is None) == passes


def test_shrinking_keeps_only_what_fails():
    lines = "v0 = x0.relu()", "v1 = v0.sin()", "v2 = v1 + x1"
    long = replace(case("", [(40, 40)], [(40,)], gradients=True), lines=lines, outputs=("v2",))
    short = shrink(long, lambda smaller: "sin" in smaller.source)
    assert short.lines == ("v1 = x0.sin()",) and not short.gradients
    assert [each.shapes for each in short.inputs] == [((2, 2),)]
