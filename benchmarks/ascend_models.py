"""Estimates whole float16 models on the Ascend, and prints the table of docs/ascend.md.

`python -m benchmarks.ascend_models [--check] [name ...]`. The weights are downloaded on first use.
"""

import argparse
import runpy
from pathlib import Path

import torch
import transformers

import npucc
from benchmarks.contenders import Inputs
from benchmarks.models import MODELS, MORE_MODELS, cases
from npucc.tools.profiling import profile

NAMES = ["resnet50", "minilm", "smollm2"]
VENDOR = Path(__file__).parent.parent / "test" / "vendor.py"


def check(program: npucc.Program, model: torch.nn.Module, args: Inputs) -> None:
    """Build every kernel for a card as the tests do, and hold the simulator's results to eager."""
    build = runpy.run_path(str(VENDOR))["built"]
    for kernel in program.plan.kernels:
        build(kernel)
    if not (report := npucc.check(program, model, args)):
        raise SystemExit(str(report))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, *MORE_MODELS]
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(known)}")
    parser.add_argument("--check", action="store_true", help="also build and simulate each model")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model called {min(unknown)!r}")

    transformers.logging.disable_progress_bar()
    print("| model | launches | estimated µs | roofline µs | ratio |\n|---|--:|--:|--:|--:|")
    for name, model, inputs in cases(options.names):
        args = tuple(each.half() if each.is_floating_point() else each for each in inputs)
        program = npucc.compile(model.half(), args, target="ascend910b")
        if options.check:
            check(program, model, args)
        timed = profile(program, args)
        estimate, roofline = timed.microseconds, timed.roofline
        cells = (
            f"{len(timed.launches)} | {estimate:.0f} | {roofline:.0f} | {estimate / roofline:.1f}"
        )
        print(f"| {name} | {cells} |", flush=True)
    if options.check:
        print("\nEvery kernel builds as far as hivmc, and each model matches eager.")
    print("\nSimulated for a 910B2: nothing ran on a card.")


if __name__ == "__main__":
    main()
