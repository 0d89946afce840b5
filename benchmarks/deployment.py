"""What an artifact costs apart from its kernels: a load and memory.

`python -m benchmarks.deployment [model ...]`. The weights are downloaded on first use.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import npucc
from benchmarks.models import MODELS

PROCESSES = 5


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
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            report_model(name, Path(folder))


if __name__ == "__main__":
    main()
