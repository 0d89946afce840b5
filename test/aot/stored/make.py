"""Writes a small artifact of the current format, which later releases must still open."""

from pathlib import Path

import torch

import npucc
from npucc.runtime.container import FORMAT_VERSION


class Model(torch.nn.Module):
    """Has a weight, a mutated buffer, a dynamic size, a keyword and a nested result."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(8.0))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, *, bias):
        self.calls.add_(1)
        return {"scores": ((x - x.mean(0)) * self.weight + bias).softmax(1), "rows": x.shape[0]}


shapes = {"x": {0: torch.export.Dim("rows", min=1, max=64)}, "bias": None}
arguments = (torch.ones(4, 8),), {"bias": torch.ones(8)}
program = npucc.compile(Model(), *arguments, dynamic_shapes=shapes, cpu="x86-64-v2")
program.save(Path(__file__).with_name(f"format-{FORMAT_VERSION}.npu"))
