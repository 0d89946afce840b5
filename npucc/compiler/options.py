"""The target and the precision that a user's options ask for."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from npucc.dialects.targets import TARGETS, Target, host
from npucc.passes.precision.products import is_within
from npucc.passes.precision.reduce_precision import HALVES, PRECISIONS
from npucc.runtime.errors import OptionError


def chosen_target(name: str, cpu: str | None) -> Target:
    """Raises OptionError unless this machine can build for it."""
    if not isinstance(name, str):
        raise OptionError(f"the target is a name such as 'cpu' or 'ascend910b', not {name!r}")
    cpus = [name for name, each in TARGETS.items() if each.architecture == host().architecture]
    if cpu is not None and name != "cpu":
        raise OptionError(f"a CPU can be chosen only for the cpu target, not for {name}")
    try:
        target = Target.parse(cpu if cpu in cpus else name)
    except ValueError as error:
        raise OptionError(str(error)) from None
    if cpu not in (None, *cpus) or target.architecture not in ("", host().architecture):
        raise OptionError(f"this machine can build for {', '.join(cpus)}, not for {cpu or name}")
    return target


@dataclass(frozen=True)
class Precision:
    """`kept` names the modules that stay as they are."""

    name: str
    kept: tuple[str, ...] = ()
    statistics: Mapping[int, torch.Tensor] = field(default_factory=dict)
    """By the position of a weight, what calibration found of the channels that it multiplies."""


def chosen_precision(
    name: str | None, kept: Iterable[str], is_calibrated: bool, target: Target
) -> Precision | None:
    names = (kept,) if isinstance(kept, str) or not isinstance(kept, Iterable) else tuple(kept)
    if strays := [each for each in names if not isinstance(each, str)]:
        given = type(strays[0]).__name__
        raise OptionError(f"keep_float32 takes the names of modules, not a {given}")
    if name is not None and name not in PRECISIONS:
        raise OptionError(f"the precision is one of {', '.join(PRECISIONS)}, not {name!r}")
    if is_calibrated and (name is None or name in HALVES):
        raise OptionError("calibration is only for the precisions int8 and int4")
    if name is None:
        if names:
            raise OptionError("without a precision, every module already keeps its own")
        return None
    if HALVES.get(name) in target.refused_dtypes:
        raise OptionError(f"{target.name} cannot compute in {name}")
    return Precision(name, names)


def require_modules(names: Iterable[str], modules: Collection[str]) -> None:
    """`modules` are those that compute anything. A misspelt name must not pass for a kept one."""
    for name in names:
        if not any(is_within(module, [name]) for module in modules):
            ending = [each for each in modules if f".{name}." in f"{each}."]
            near = sorted(ending, key=len) or difflib.get_close_matches(name, modules, 1, cutoff=0)
            hint = f"; the nearest is {near[0]!r}" if near else ""
            raise OptionError(f"the model runs no module called {name!r}{hint}")
