"""What a call costs apart from its kernels, beside a backend that does nothing.

`python -m benchmarks.calls`. A cold call comes after other work has filled the caches.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import npucc
from benchmarks.timing import Call, keep_freed_memory

_ROUNDS, _WARM_CALLS, _COLD_CALLS = 30, 100, 10
_OTHER_WORK_BYTES = 8 << 20


def nothing(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """A backend that gives the same results on every call. What it costs is Dynamo's share."""
    results = module(*inputs)
    return lambda *inputs: results


class Chain(torch.nn.Module):
    def __init__(self, weights: int) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(weights, 8).unbind())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            x = x + weight
        return x


def cases() -> dict[str, tuple[Callable[..., Any], tuple[torch.Tensor, ...]]]:
    return {
        "add of 4x8": (lambda x, y: x + y, (torch.randn(4, 8), torch.randn(4, 8))),
        "add_ of 4x8": (lambda x, y: x.add_(y), (torch.randn(4, 8), torch.randn(4, 8))),
        "50 weights": (Chain(50), (torch.randn(4, 8),)),
        "512 KiB, a team": (lambda x: x * 2, (torch.randn(128, 1024),)),
    }


def contenders(function: Callable[..., Any], args: tuple[torch.Tensor, ...]) -> dict[str, Call]:
    backends = {"nothing": nothing, "inductor": "inductor", "npucc": "npucc"}
    functions = {
        "eager": function,
        **{name: torch.compile(function, backend=x, dynamic=False) for name, x in backends.items()},
        "program": npucc.compile(function, args),
    }
    return {name: lambda each=each: each(*args) for name, each in functions.items()}


def microseconds(calls: Mapping[str, Call], between: Call, repeats: int) -> dict[str, float]:
    """Medians. The calls take turns, so that noise falls on all alike."""
    times: dict[str, list[int]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            call()
            for _ in range(repeats):
                between()
                start = time.perf_counter_ns()
                call()
                times[name].append(time.perf_counter_ns() - start)
    return {name: statistics.median(each) / 1e3 for name, each in times.items()}


@torch.no_grad()
def main() -> None:
    keep_freed_memory()
    other_work = torch.zeros(_OTHER_WORK_BYTES // 4).neg_
    states = {"warm": (tuple, _WARM_CALLS), "cold": (other_work, _COLD_CALLS)}
    for number, (name, case) in enumerate(cases().items()):
        torch.compiler.reset()
        calls = contenders(*case)
        if not number:
            print(f"{'microseconds':22}" + "".join(f"{each:>10}" for each in calls))
        for state, (between, repeats) in states.items():
            times = microseconds(calls, between, repeats).values()
            print(f"{name:17}{state:5}" + "".join(f"{each:10.2f}" for each in times))


if __name__ == "__main__":
    main()
