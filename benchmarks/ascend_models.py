"""Estimates whole models on the Ascend at each precision, and prints the table of docs/ascend.md.

`python -m benchmarks.ascend_models [--check] [--precision half int8 ...] [name ...]`.
The weights are downloaded on first use.
"""

import argparse
import copy
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import npucc
from benchmarks.contenders import Inputs
from benchmarks.models import MODELS, MORE_MODELS
from benchmarks.samples import CALIBRATION_SAMPLES, sample
from npucc.passes.precision.reduce_precision import PRECISIONS
from npucc.tools.profiling import profile

ROOT = Path(__file__).parent.parent
NAMES = ["resnet50", "smollm2", "smollm2_step", "wide_layer", "wide_layer_step"]
CAPACITY = 256


class Workload(NamedTuple):
    model: torch.nn.Module
    inputs: Inputs
    calibration: list[Inputs] | None = None
    wrapped: Callable[[Any], torch.nn.Module] = lambda model: model
    """What is compiled, once the model has its dtype."""


def pretrained(name: str) -> Workload:
    """Only models of images are calibrated."""
    model, like = (MODELS | MORE_MODELS)[name]()
    inputs, count = sample(model, like), CALIBRATION_SAMPLES * (like[0].ndim == 4)
    return Workload(model, inputs, [sample(model, like) for _ in range(count)] or None)


def wide_layer() -> Workload:
    """One layer of a language model that is 2048 wide, with random weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    return Workload(Logits(transformers.LlamaForCausalLM(config)), (torch.randint(256, (1, 128)),))


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def one_step(prompt: Callable[[], Workload]) -> Workload:
    """One token of the same model, with a cache."""
    whole, read = prompt(), runpy.run_path(str(ROOT / "examples" / "chat" / "build.py"))["Read"]
    token = whole.inputs[0][0, :1].clone()
    return Workload(whole.model, (token,), wrapped=lambda each: read(each.model, CAPACITY))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{name: partial(pretrained, name) for name in (*MODELS, *MORE_MODELS)},
    "smollm2_step": partial(one_step, partial(pretrained, "smollm2")),
    "wide_layer": wide_layer,
    "wide_layer_step": partial(one_step, wide_layer),
}


def cells(workload: Workload, precision: str, checks: bool) -> list[str]:
    model, args, options = workload.model, workload.inputs, dict[str, Any]()
    if precision == "half":
        model = copy.deepcopy(model).half()
        args = tuple(each.half() if each.is_floating_point() else each for each in args)
    else:
        calibration = workload.calibration if precision.startswith("int") else None
        options = {"precision": precision, "calibration": calibration}
    program = npucc.compile(workload.wrapped(model), args, target="ascend910b", **options)
    timed, megabytes = profile(program, args), program.artifact.weight_bytes / 1e6
    numbers = len(timed.launches), megabytes, timed.microseconds, timed.roofline
    found = [f"{number:.0f}" for number in numbers]
    if checks:
        build = runpy.run_path(str(ROOT / "test" / "vendor.py"))["built"]
        for kernel in program.plan.kernels:
            build(kernel)
        expected = workload.wrapped(workload.model)(*workload.inputs)
        for each in program, npucc.compile(workload.wrapped(model), args, **options):
            found.append(f"{(each(*args) - expected).norm() / expected.norm():.2%}")
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["half", *PRECISIONS],
        default=["half", "f16", "int8", "int4"],
        help="half is model.half()",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also build each kernel as for a card, and give the error there and on this CPU",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no model called {min(unknown)!r}")

    transformers.logging.disable_progress_bar()
    columns = ["launches", "weights MB", "estimated µs", "roofline µs"]
    columns += ["error", "error on cpu"] * options.check
    print(f"| model | precision | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for name in options.names:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        for precision in options.precision:
            row = name, precision, *cells(workload, precision, options.check)
            print(f"| {' | '.join(row)} |", flush=True)
    if options.check:
        print("\nEvery kernel builds as far as hivmc.")
    print("\nSimulated for a 910B2: nothing ran on a card.")


if __name__ == "__main__":
    main()
