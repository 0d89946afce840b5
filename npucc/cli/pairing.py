"""Pairs arrays with a program's inputs when their names do not, unless that could swap them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npucc.method import Method
from npucc.runtime.errors import InputError
from npucc.runtime.plan import GlobalBuffer

NamedArrays = dict[str, np.ndarray]

_INTEGER = GlobalBuffer("", "int64", (), (), 8)


def paired_by_order(
    method: Method, wanted: Sequence[str], files: Sequence[tuple[Path, NamedArrays]]
) -> NamedArrays:
    """The files are in the user's order. Within one, only numbers such as `arr_0` give an order."""
    plan = method.plan
    buffers = {plan.buffers[buffer].name: plan.buffers[buffer] for buffer in plan.inputs}
    held = [name for _, arrays in files for name in arrays]
    refusal = f"the program takes the inputs {list(wanted)}, but the files hold {held}"
    if len(held) != len(wanted):
        raise InputError(refusal)
    paired: dict[str, tuple[str, np.ndarray]] = {}
    for path, arrays in files:
        slots = wanted[len(paired) : len(paired) + len(arrays)]
        if names := in_order(arrays):
            paired |= {slot: (name, arrays[name]) for slot, name in zip(slots, names)}
            continue
        for name, array in arrays.items():
            fitting = [slot for slot in slots if _fits(array, buffers.get(slot, _INTEGER))]
            if not fitting:
                raise InputError(f"{refusal}, and {name} has the dtype and shape of none")
            if len(fitting) > 1 or fitting[0] in paired:
                raise InputError(f"{refusal}; {path} keeps no order, so rename or number them")
            paired[fitting[0]] = name, array
    for slot, (name, _) in paired.items():
        if any(_likeness(name, other) > _likeness(name, slot) for other in wanted):
            raise InputError(f"{refusal}, and by their order {name} would be {slot}")
    return {slot: array for slot, (_, array) in paired.items()}


def in_order(arrays: NamedArrays) -> list[str]:
    """Their names, if those give an order."""
    has_order = len(arrays) == 1 or _are_numbered(list(arrays))
    return sorted(arrays, key=_numbers) if has_order else []


def _numbers(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether they differ only in numbers that count up, as sizes such as `image224` do not."""
    numbers = sorted((_numbers(name) or [0])[-1] for name in names)
    stems = {re.sub(r"\d+(?=\D*$)", "", name) for name in names}
    return len(stems) == 1 and numbers == list(range(numbers[0], numbers[0] + len(names)))


def _fits(array: np.ndarray, buffer: GlobalBuffer) -> bool:
    dtypes = ("bfloat16", "float32") if buffer.dtype == "bfloat16" else (buffer.dtype,)
    return (
        array.dtype.name in dtypes
        and array.ndim == len(buffer.shape)
        and all(
            isinstance(ours, str) or ours == its for ours, its in zip(buffer.shape, array.shape)
        )
    )


def _likeness(name: str, other: str) -> tuple[bool, int]:
    """Whether two names are one, and how many words they share: `mask` and `attention_mask` one."""
    first, second = (set(re.findall(r"[^\W_]+", each.casefold())) for each in (name, other))
    return name.casefold() == other.casefold(), sum(not x.isdecimal() for x in first & second)
