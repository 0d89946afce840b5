"""Random ops on the device draw from its own generators, and leave the CPU's sequence alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npucc.capture import noise
from npucc.npu.memory import DEVICE, is_npu, require_device
from npucc.torch_internals.operators import OpOverload, overloads, parameters

aten = torch.ops.aten


class Generator(torch.Generator):
    """What `torch.Generator("npu")` gives: a CPU generator that says it is the device's."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE

    def clone_state(self) -> "Generator":
        clone = Generator()
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (), (self.initial_seed(), None, self.get_state())


default = Generator()
default.manual_seed(torch.initial_seed())


def class_for(device: Any = "cpu") -> type[Generator] | None:
    if not is_npu(torch.device(device)):
        return None
    require_device(torch.device(device))
    return Generator


def seeded(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> tuple[OpOverload, tuple, dict]:
    """The same call of a random op, with the device's generator unless it has another."""
    op = _overload_with_generator(op)
    names = [each.name for each in parameters(op)]
    if "generator" in names[len(args) :]:
        kwargs = kwargs | {"generator": kwargs.get("generator") or default}
    elif "generator" in names:
        args = tuple(x or default if name == "generator" else x for x, name in zip(args, names))
    return op, args, kwargs


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`native_dropout`, which has no overload with a generator."""
    return noise.FORMULAS[aten.native_dropout.default](draw, x, p, train)


def draw(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run a random op on the hosts of its npu tensors."""
    if op is aten.native_dropout.default:
        return dropout(*args, **kwargs)
    op, args, kwargs = seeded(op, args, kwargs)
    return op(*args, **kwargs)


def draw_and_save_state(op: OpOverload, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return default.get_state(), draw(op, *args, **kwargs)


def draw_again(state: Tensor, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    current = default.get_state()
    default.set_state(state)
    try:
        return draw(op, *args, **kwargs)
    finally:
        default.set_state(current)


def drawing(op: OpOverload) -> Callable[..., Any]:
    """`draw` for one op, as a function with that op's name."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return draw(op, *args, **kwargs)

    function.__name__ = op.overloadpacket.__name__
    return function


@functools.cache
def _overload_with_generator(op: OpOverload) -> OpOverload:
    """The overload that differs from this one only by taking a generator, or else this one."""

    def signature(overload: OpOverload) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in parameters(overload)}

    wanted = signature(op) | {("generator", "Optional[Generator]")}
    candidates = op, *overloads(op.overloadpacket)
    return next((each for each in candidates if signature(each) == wanted), op)
