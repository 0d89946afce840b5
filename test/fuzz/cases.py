"""A program with the ways in which it is compiled and called. Its `repr` rebuilds it."""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "b8": torch.bool,
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    """One for each call."""
    order: tuple[int, ...] = ()
    """The dims in memory, slowest first; empty for row-major."""
    gaps: tuple[int, ...] = ()
    """The dims that skip every other element."""
    below: tuple[int, ...] = ()
    """If it holds positions, their bound in each call."""
    weight: bool = False
    """Whether a program that is compiled ahead of time has it as a constant."""

    def tensor(self, call):
        shape, dtype = self.shapes[0 if self.weight else call], DTYPES[self.dtype]
        seed = torch.Generator().manual_seed(int(self.name[1:]) * 8 + call * (not self.weight))
        if self.below:
            values = torch.randint(max(1, self.below[call]), shape, generator=seed)
        else:
            values = torch.randn(shape, generator=seed)
            values = values if dtype.is_floating_point else (values * 4).int()
            values = values > 0 if dtype is torch.bool else values
        return self.laid_out(values.to(dtype))

    def laid_out(self, values):
        steps = [1 + (dim in self.gaps) for dim in range(values.dim())]
        sizes = [size * step for size, step in zip(values.shape, steps)]
        order = self.order or tuple(range(len(sizes)))
        memory = torch.empty_permuted(sizes, order, dtype=values.dtype)
        view = memory.zero_()[tuple(slice(step - 1, None, step) for step in steps)]
        return view.detach().copy_(values)


@dataclass(frozen=True)
class Case:
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    """Each is `name = expression`."""
    outputs: tuple[str, ...]
    target: str = "cpu"
    threads: int = 1
    ahead_of_time: bool = False
    dynamic: bool = False
    gradients: bool = False

    @property
    def calls(self):
        return range(len(self.inputs[0].shapes))

    @property
    def source(self):
        names = ", ".join(each.name for each in self.inputs)
        body = [*self.lines, f"return ({', '.join(self.outputs)},)"]
        return "\n    ".join([f"def program({names}):", *body])

    def function(self, dtypes=DTYPES):
        namespace = {"torch": torch, "F": F, "inf": float("inf"), "__name__": "fuzz", **dtypes}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, call):
        return [each.tensor(call) for each in self.inputs]


def names_in(text):
    return re.findall(r"\b[xv]\d+\b", text)
