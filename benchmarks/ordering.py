"""Sorts, selections and searches against eager: `python -m benchmarks.ordering`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import randn

import npucc
from benchmarks.timing import keep_freed_memory, race


def cases() -> dict[str, tuple[Callable[..., Any], *tuple[torch.Tensor, ...]]]:
    square, million = randn(1000, 1000), randn(10**6)
    return {
        "top 50 of 1 x 49,152, scaled": (lambda x: (x / 0.7).topk(50), randn(1, 49152)),
        "top 50 of 64 x 50,257": (lambda x: x.topk(50), randn(64, 50257)),
        "top 2 of 4,096 x 64": (lambda x: x.topk(2), randn(4096, 64)),
        "top 8 of 4,096 x 64": (lambda x: x.topk(8), randn(4096, 64)),
        "sort of 1 x 49,152": (lambda x: x.sort(descending=True), randn(1, 49152)),
        "sort of a million": (lambda x: x.sort(), million),
        "sort of a million int32": (lambda x: x.sort(), torch.randperm(10**6).int()),
        "sort of a million int64": (lambda x: x.sort(), torch.randperm(10**6)),
        "sort of 1,000 rows of 1,000": (lambda x: x.sort(), square),
        "sort of its columns": (lambda x: x.sort(0), square),
        "median of its rows": (lambda x: x.median(1), square),
        "median of a million": (lambda x: x.median(), million),
        "cummax of 1,000 rows of 1,000": (lambda x: x.cummax(1), square),
        "cummax of a million": (lambda x: x.cummax(0), million),
        "100,000 searches in 1,000": (torch.bucketize, randn(10**5), randn(1000).msort()),
    }


def report() -> None:
    keep_freed_memory()
    print("| case | eager, us | `torch.compile` | ahead of time |\n|---|--:|--:|--:|")
    for name, (function, *args) in cases().items():
        torch.compiler.reset()
        contenders = {
            "eager": function,
            "torch.compile": torch.compile(function, backend="npucc", dynamic=False),
            "ahead of time": npucc.compile(function, tuple(args)),
        }
        calls = {label: partial(each, *args) for label, each in contenders.items()}
        eager, *ours = race(calls, rounds=3, repeats=4).values()
        print(f"| {name} | {eager * 1e6:,.0f} |", *(f"{eager / each:.1f}x |" for each in ours))


if __name__ == "__main__":
    report()
