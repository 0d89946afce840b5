"""The target that a user's options ask for."""

from npucc.dialects.targets import TARGETS, Target, host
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
