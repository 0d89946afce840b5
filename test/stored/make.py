"""Writes small artifacts of the current format, which later releases must still open.

It never writes over one: an artifact that a release has made is the evidence.
"""

from pathlib import Path

import torch

import npucc
from npucc.runtime.container import FORMAT_VERSION


def ramp(*shape):
    """Weights that any release of torch makes alike, and that float16 holds exactly."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % 23 - 11).view(shape) / 32


class Scores(torch.nn.Module):
    """Has a weight, a mutated buffer, a dynamic size, a keyword and a nested result."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(8.0))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, *, bias):
        self.calls.add_(1)
        return {"scores": ((x - x.mean(0)) * self.weight + bias).softmax(1), "rows": x.shape[0]}


class Products(torch.nn.Module):
    """Has a lookup that can fail, two products with weights, a norm and a mutated buffer."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(ramp(10, 24))
        self.up = torch.nn.Parameter(ramp(40, 24))
        self.bias = torch.nn.Parameter(ramp(40))
        self.down = torch.nn.Parameter(ramp(40, 20))
        self.register_buffer("total", ramp(20))

    def forward(self, x, ids):
        functional = torch.nn.functional
        hidden = functional.linear(x + functional.embedding(ids, self.table), self.up, self.bias)
        result = functional.layer_norm(functional.gelu(hidden) @ self.down, (20,))
        self.total.add_(result.sum(0))
        return result


class Slots(torch.nn.Module):
    """Two of these share a weight and a buffer of zeros, of which each has another view."""

    def __init__(self, weight, slots, writes):
        super().__init__()
        self.weight, self.writes = weight, writes
        self.register_buffer("slots", slots)

    def forward(self, x):
        return (self.slots.add_(x) if self.writes else self.slots + x) * self.weight


def slots():
    weight, whole = torch.nn.Parameter(ramp(8)), torch.zeros(4, 8)
    return {"write": Slots(weight, whole, True), "read": Slots(weight, whole[2], False)}


def programs():
    methods = {name: torch.export.export(each, (ramp(8),)) for name, each in slots().items()}
    yield "-methods", npucc.compile(methods, cpu="x86-64-v2")
    rows = {0: torch.export.Dim("rows", min=1, max=64)}
    arguments = (torch.ones(4, 8),), {"bias": torch.ones(8)}
    shapes = {"x": rows, "bias": None}
    yield "", npucc.compile(Scores(), *arguments, dynamic_shapes=shapes, cpu="x86-64-v2")
    args = torch.ones(16, 24), torch.ones(16, dtype=torch.int64)
    for name, options in {"cpu": {"cpu": "x86-64-v2"}, "ascend": {"target": "ascend910b"}}.items():
        program = npucc.compile(Products(), args, dynamic_shapes=(rows, rows), **options)
        yield f"-products-{name}", program


if __name__ == "__main__":
    for suffix, program in programs():
        path = Path(__file__).with_name(f"format-{FORMAT_VERSION}{suffix}.npu")
        if not path.exists():
            program.save(path)
