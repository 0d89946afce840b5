"""Races kernels: the stated workloads, random ones, and forward with backward."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from benchmarks import contenders
from benchmarks.contenders import Function, Inputs
from benchmarks.random_cases import Case
from benchmarks.timing import Call, race, seconds
from benchmarks.workloads import WORKLOADS, Builder

Contender = Callable[[Function, Inputs], Call]
Results = dict[str, dict[str, float]]
"""Seconds for a call, by case and then by contender."""

PEERS = "eager", "inductor"
_BOUNDS = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def stated_cases(scale: float, builders: dict[str, Builder] = WORKLOADS) -> Iterator[Case]:
    for name, build in builders.items():
        torch.manual_seed(0)
        yield name, *build(scale)


def training_cases() -> Iterator[Case]:
    """The stated shapes of four kernels, with inputs that need gradients."""
    functions: dict[str, Function] = {"masked_softmax": lambda x, _: F.softmax(x, -1)}
    for name in ("layer_norm", "batch_norm_training", "masked_softmax", "max_pool2d"):
        function, inputs = WORKLOADS[name](1)
        yield name.removeprefix("masked_"), functions.get(name, function), inputs


def with_backward(contender: Contender) -> Contender:
    def trained(function: Function, inputs: Inputs) -> Call:
        leaves = tuple(x.detach().requires_grad_() for x in inputs)
        forward = contender(function, leaves)
        seed = torch.arange(function(*inputs).numel()).sin().view_as(function(*inputs))

        @torch.enable_grad()
        def call() -> Any:
            return torch.autograd.grad(forward(), leaves, seed, allow_unused=True)  # type: ignore[arg-type]

        return call

    trained.__name__ = contender.__name__
    return trained


def measure(
    cases: Iterable[Case], racers: Sequence[Contender], rounds: int = 7
) -> tuple[Results, Results]:
    """The time of a call and of the first call. npucc's results must match eager's."""
    print(f"{'microseconds':60}" + "".join(f"{each.__name__:>14}" for each in racers))
    times: Results = {}
    firsts: Results = {}
    for name, function, inputs in cases:
        torch._dynamo.reset()
        calls, firsts[name] = {}, {}
        for contender in racers:
            try:
                call = contender(function, inputs)
                firsts[name][contender.__name__] = seconds(call)
                calls[contender.__name__] = call
            except Exception:
                if contender is not contenders.onnx_runtime:  # which lacks some ops and dtypes
                    raise
        for ours in calls.keys() & {"torch_compile", "dynamic", "program"}:
            _assert_close(calls[ours](), calls["eager"]())
        times[name] = race(calls, rounds)
        row = (times[name].get(each.__name__, float("nan")) * 1e6 for each in racers)
        print(f"{name:60.60}" + "".join(f"{x:14.0f}" for x in row), flush=True)
    return times, firsts


def speedups(results: Results, ours: str, peers: Sequence[str] = PEERS) -> dict[str, float]:
    """By case, the best of `peers` over `ours`. Cases that a peer cannot run are left out."""
    return {
        name: min(times[peer] for peer in peers) / times[ours]
        for name, times in results.items()
        if times.keys() >= {ours, *peers}
    }


def summarize(results: Results, ours: str, peers: Sequence[str] = PEERS, worst: int = 1) -> None:
    if ratios := speedups(results, ours, peers):
        mean, slower = (
            statistics.geometric_mean(ratios.values()),
            sum(x < 1 for x in ratios.values()),
        )
        print(
            f"{ours} against {', '.join(peers)}: {mean:.2f}x, slower on {slower} of {len(ratios)}"
        )
        for name in sorted(ratios, key=ratios.__getitem__)[:worst]:
            print(f"    {ratios[name]:.2f}x {name}")


def _assert_close(ours: Any, expected: Any) -> None:
    for got, wanted in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        if wanted is not None:
            bound = _BOUNDS.get(wanted.dtype, 1e-3) * wanted.is_floating_point()
            torch.testing.assert_close(got, wanted, rtol=bound, atol=bound)
