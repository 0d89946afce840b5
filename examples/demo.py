"""Compile a small model ahead of time, for this CPU and for the Ascend 910B, and check both."""

import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

import npucc
from npucc.tools.profiling import profile


class Block(torch.nn.Module):
    """A residual add, group norm and SiLU; then pooling, layer norm and softmax."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.group_norm = torch.nn.GroupNorm(8, channels)
        self.pool = torch.nn.MaxPool2d(3, stride=2, padding=1)
        self.layer_norm = torch.nn.LayerNorm(side * side // 4)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        x = F.silu(self.group_norm(x + residual))
        x = self.pool(x).flatten(2)
        return self.layer_norm(x).softmax(-1)


def microseconds(function, args) -> float:
    return statistics.median(timeit.repeat(lambda: function(*args), number=1, repeat=50)) * 1e6


def compile_and_check(model, args, target: str, folder: Path) -> npucc.Program:
    print(f"\n=== {target} ===\n")
    path = folder / f"{target}.npu"
    npucc.compile(model, args, target=target).save(path)
    program = npucc.load(path)
    print(profile(program, args), end="\n\n")
    report = npucc.check(program, model, args)
    print(report)
    if not report.passed:
        raise SystemExit(1)
    return program


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Block(channels=64, side=32).eval()
    args = (torch.randn(8, 64, 32, 32), torch.randn(8, 64, 32, 32))
    with tempfile.TemporaryDirectory() as folder:
        program = compile_and_check(model, args, "cpu", Path(folder))
        eager, compiled = microseconds(model, args), microseconds(program, args)
        print(f"\neager {eager:.0f} us, npucc {compiled:.0f} us: {eager / compiled:.1f}x as fast")
        compile_and_check(model, args, "ascend910b", Path(folder))
        print("\nThe Ascend kernels ran on npucc's simulator, not on a card.")


if __name__ == "__main__":
    main()
