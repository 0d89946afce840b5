"""What an artifact costs apart from its kernels: a call, a load and memory.

`python -m benchmarks.deployment [model ...]`. The weights are downloaded on first use.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

import npucc
from benchmarks.models import MODELS

PROCESSES = 5


def report_call_overhead() -> None:
    x, y = torch.randn(2, 4, 8)
    axes = {0: torch.export.Dim("rows")}
    static = npucc.compile(torch.add, (x, y))
    dynamic = npucc.compile(lambda x, y: x + y, (x, y), dynamic_shapes=(axes, axes))
    calls = {
        "eager": (torch.add, x, y),
        "tensors": (static, x, y),
        "arrays": (static, x.numpy(), y.numpy()),
        "dynamic": (dynamic, x, y),
    }
    for name, (f, a, b) in calls.items():
        seconds = timeit.repeat("f(a, b)", globals={"f": f, "a": a, "b": b}, number=1000, repeat=50)
        print(f"add of 4x8, {name}: {min(seconds) * 1e3:.2f} us")


def least_costs(model: Path, inputs: Path) -> str:
    command = [sys.executable, "-m", "benchmarks.fresh_process", model, inputs]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(PROCESSES)]
    return ", ".join(f"{cost} {min(run[cost] for run in runs):.0f}" for cost in runs[0])


def report_model(name: str, folder: Path) -> None:
    model, inputs = MODELS[name]()
    program = npucc.compile(model, inputs)
    program.save(folder / "model.npu")
    torch.onnx.export(model, inputs, folder / "model.onnx", verbose=False)
    np.savez(folder / "inputs.npz", *inputs)
    weights = sum(data.nbytes for data in program.artifact.constants.values())
    arena = program.plan.layout().arena_bytes
    print(f"{name}: weights MiB {weights / 2**20:.0f}, arena MiB {arena / 2**20:.0f}")
    print("  npucc:       ", least_costs(folder / "model.npu", folder / "inputs.npz"))
    print("  ONNX Runtime:", least_costs(folder / "model.onnx", folder / "inputs.npz"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    names = parser.parse_args().names
    report_call_overhead()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            report_model(name, Path(folder))


if __name__ == "__main__":
    main()
