"""Compile a small model ahead of time, for this CPU and for the Ascend 910B, and check both."""

import os
import shutil
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

import npucc
from npucc.tools.profiling import Profile, profile

CORES = {"vector": "vector", "cube": "cube", "mix": "cube and vector"}


class Block(torch.nn.Module):
    """A residual add, group norm and SiLU; pooling and layer norm; two linear layers."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.group_norm = torch.nn.GroupNorm(8, channels)
        self.pool = torch.nn.MaxPool2d(3, stride=2, padding=1)
        self.layer_norm = torch.nn.LayerNorm(side * side // 4)
        self.hidden = torch.nn.Linear(side * side // 4, 32)
        self.head = torch.nn.Linear(32, 16)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        x = F.silu(self.group_norm(x + residual))
        x = self.pool(x).flatten(2)
        return self.head(F.gelu(self.hidden(self.layer_norm(x))))


def microseconds(function, args) -> float:
    return statistics.median(timeit.repeat(lambda: function(*args), number=1, repeat=50)) * 1e6


def race(program: npucc.Program, model, args) -> None:
    peers = {"eager": model}
    if shutil.which(os.environ.get("CXX", "g++")):
        print("\nCompiling with Inductor, to compare...", flush=True)
        peers["Inductor"] = torch.compile(model)
        peers["Inductor"](*args)
    ours = microseconds(program, args)
    print(f"\nnpucc takes {ours:.0f} us")
    for name, peer in peers.items():
        theirs = microseconds(peer, args)
        print(f"{name} takes {theirs:.0f} us: npucc is {theirs / ours:.1f}x as fast")


def compile_and_check(model, args, target: str, folder: Path) -> tuple[npucc.Program, Profile]:
    print(f"\n=== {target} ===\n")
    path = folder / f"{target}.npu"
    npucc.compile(model, args, target=target).save(path)
    program = npucc.load(path)
    print(timed := profile(program, args), end="\n\n")
    report = npucc.check(program, model, args)
    print(report)
    if not report.passed:
        raise SystemExit(1)
    return program, timed


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Block(channels=64, side=32).eval()
    args = (torch.randn(8, 64, 32, 32), torch.randn(8, 64, 32, 32))
    with tempfile.TemporaryDirectory() as folder:
        program, _ = compile_and_check(model, args, "cpu", Path(folder))
        race(program, model, args)

        program, timed = compile_and_check(model, args, "ascend910b", Path(folder))
        print()
        for kernel in program.plan.kernels:
            print(f"{kernel.name} runs on the {CORES[kernel.properties['core_type']]} cores")
        print(f"\nAscend 910B: {timed.microseconds:.0f} us, simulated. Nothing ran on a card.")


if __name__ == "__main__":
    main()
