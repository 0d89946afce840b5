"""Checks a program that has state over a sequence of calls, each of which may take any method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from npucc.aot import exporting, misuse
from npucc.program import Program
from npucc.runtime.errors import InputError
from npucc.tools.comparison import Comparison, KernelComparison, Report
from npucc.tools.snapshots import preserved


def check_calls(
    check: Callable[..., Report], program: Any, models: Any, calls: Sequence[Any]
) -> Report:
    """`check` each call, and then make it. The report ends with the first that differs, and has
    the kernels of only its last call.
    """
    if not isinstance(program, Program):
        raise InputError(f"calls need a whole program, not a {type(program).__name__}")
    if not misuse.is_methods(models):
        models = {program.method().name: models}
    steps = [_step(call, program, models) for call in calls]
    if not steps:
        raise InputError("there are no calls to check")
    eager = {
        name: x.module() if isinstance(x, ExportedProgram) else x for name, x in models.items()
    }
    twin, outputs, kernels = program.copy(), list[Comparison](), list[KernelComparison]()
    with preserved(eager), torch.no_grad():
        for number, (name, *arguments) in enumerate(steps, start=1):
            report = check(twin[name], models[name], *arguments)
            label = f"call {number}, {name}: "
            outputs += (replace(each, name=label + each.name) for each in report.outputs)
            kernels = [replace(each, kernel=label + each.kernel) for each in report.kernels]
            if not report.passed:
                break
            for function in (twin[name], eager[name]):
                args, kwargs = exporting.copied(exporting.as_tensors(arguments))
                function(*args, **kwargs)
    return Report(outputs, kernels, report.notes, report.layers)


def _step(call: Any, program: Program, models: Mapping[str, Any]) -> tuple[str, Any, Any]:
    match call:
        case (str(name), args):
            return _step((name, args, {}), program, models)
        case (str(name), args, Mapping() as kwargs):
            if program[name].name not in models:
                raise InputError(f"there is no model for the method {name!r}")
            signature = program[name].signature
            return name, *signature.as_exported(signature.by_name(exporting.as_tuple(args), kwargs))
    raise InputError("each call must be (method, args) or (method, args, kwargs)")
