"""Races npucc against eager, Inductor, ONNX Runtime and the memory floor."""

import argparse
import logging
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import chart, contenders, kernels, long_graphs
from benchmarks.everyday import EVERYDAY
from benchmarks.random_cases import draw_cases
from benchmarks.timing import keep_freed_memory

SUITES = "stated", "everyday", "random", "training", "compile"
CHART = Path(__file__).parent.parent / "docs" / "speed.svg"
RACERS = [contenders.eager, contenders.inductor, contenders.torch_compile]


def stated(options: argparse.Namespace) -> None:
    others = [contenders.program, contenders.dynamic, contenders.onnx_runtime, contenders.floor]
    times, firsts = kernels.measure(kernels.stated_cases(options.scale), RACERS + others)
    for ours in ("torch_compile", "program"):
        kernels.summarize(times, ours, worst=3)
        kernels.summarize(times, ours, ["onnx_runtime"], worst=3)
        kernels.summarize(times, ours, ["floor"])
    kernels.summarize(times, "dynamic", ["torch_compile"])
    compiling = kernels.speedups(firsts, "torch_compile", ["inductor"])
    print(f"compiles {statistics.median(compiling.values()):.1f}x as fast as Inductor (median)")
    if options.scale == 1:
        chart.draw(times, CHART)


def everyday(options: argparse.Namespace) -> None:
    cases = kernels.stated_cases(options.scale, EVERYDAY)
    times, _ = kernels.measure(cases, [*RACERS, contenders.program])
    for ours in ("torch_compile", "program"):
        kernels.summarize(times, ours, worst=10)


def random(options: argparse.Namespace) -> None:
    times, _ = kernels.measure(
        draw_cases(options.count, options.seed), [*RACERS, contenders.program]
    )
    for ours in ("torch_compile", "program"):
        kernels.summarize(times, ours, worst=10)


def training(options: argparse.Namespace) -> None:
    times, _ = kernels.measure(kernels.training_cases(), list(map(kernels.with_backward, RACERS)))
    kernels.summarize(times, "torch_compile", worst=len(times))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the stated batch sizes")
    parser.add_argument("--count", type=int, default=100, help="of random cases")
    parser.add_argument("--seed", type=int, default=0, help="of the random cases")
    options = parser.parse_args()

    warnings.filterwarnings("ignore")
    logging.disable(logging.ERROR)
    keep_freed_memory()
    suites = dict(zip(SUITES, (stated, everyday, random, training, lambda _: long_graphs.report())))
    with tempfile.TemporaryDirectory() as empty_cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in options.only:
            suites[name](options)


if __name__ == "__main__":
    main()
