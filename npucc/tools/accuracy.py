"""Compares a program with eager torch, and finds the first kernel that differs."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from npucc import progress
from npucc.aot import exporting, provenance
from npucc.method import Method
from npucc.program import Program, method_of
from npucc.runtime.arrays import numpy_dtype
from npucc.runtime.errors import InputError, NpuccError, OptionError
from npucc.runtime.plan import Plan
from npucc.runtime.signature import GENERATOR
from npucc.tensors import Tensors
from npucc.tools.call_memory import CallMemory
from npucc.tools.comparison import Report, compare
from npucc.tools.effects import (
    Arguments,
    CallEffects,
    compare_effects,
    eager_effects,
    noise_in_effects,
    with_buffers_of,
)
from npucc.tools.kernel_results import judged_closely, judged_roughly, kernel_results
from npucc.tools.reference import Reference
from npucc.tools.sequences import check_calls
from npucc.tools.snapshots import preserved
from npucc.torch_internals.pytree import tree_map_only

_STALE = (
    "the program's buffers are not the model's, as after a call of only one of them. "
    "The other rows compare a call that starts from the model's"
)
_SAME_DRAWS = "eager was given the program's random numbers, for the seed 0"
_REDUCED = (
    "the program is in {}. Errors are root mean squares, judged by what that rounding does to "
    "eager. A kernel's is only what it adds to that of its inputs"
)
_OWN_BUFFERS = "the call starts from the model's buffers, and not from the program's"


@progress.working("checking")
def check(
    program: Program | Method,
    model: exporting.Model | Mapping[str, exporting.Model],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    calls: Sequence[Sequence[Any]] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Run `program` and `model` on the same arguments, and change none of the three.

    The report passes if the buffers match before, and the results, inputs and buffers after. Each
    element must be within `tolerance` of eager's, relative to its own size and its neighbours',
    give or take eager's own rounding. The default tolerance goes by dtype.

    A program of reduced precision must err no more than a few times what that rounding does to
    eager, in its results and in each layer. The report ranks the layers by the error that they add.

    In place of the arguments, `calls` gives a sequence of `(method, args)` or `(method, args,
    kwargs)` to run in turn. Then `model` may be a dict that has each method's model.
    """
    if calls is not None:
        if exporting.as_tuple(args) or kwargs:
            raise InputError("give either the arguments of one call, or calls, but not both")
        check_one = functools.partial(check, tolerance=tolerance)
        return check_calls(check_one, program, model, calls)
    _require_meaningful(program, model, kwargs, tolerance)
    assert not isinstance(model, Mapping) or callable(model)
    method = method_of(program)
    arguments = _as_exported(method, exporting.as_tuple(args), kwargs or {})
    eager = model.module() if isinstance(model, ExportedProgram) else model
    twin = with_buffers_of(eager, method)
    starts = (
        compare(
            f"{name} before the call", ours, Tensors().from_numpy(twin.buffers[name]), tolerance
        )
        for name, ours in method.state.buffer_copies(method.name).items()
    )
    stale = [each for each in starts if not each.passed]
    notes = [_STALE] if stale else []
    if precision := method.compiled.precision:  # after any call, its buffers differ by its rounding
        stale, notes = [], [_REDUCED.format(precision), *[_OWN_BUFFERS] * bool(stale)]
    with torch.no_grad():
        memory = CallMemory(twin, *arguments)
        with _blaming_the_model():
            with preserved(eager):
                theirs = eager_effects(eager, method.signature, exporting.copied(arguments))
            with preserved(eager):
                if not isinstance(model, ExportedProgram):
                    model = exporting.export(model, *arguments)
            with preserved(eager):
                exported = exporting.functional(model)
                reference, nodes = _reference(method, memory.plan, exported, arguments)
            if GENERATOR in method.signature.state:
                notes.append(_SAME_DRAWS)
                with preserved(seeded := exported.module()):
                    theirs = eager_effects(seeded, method.signature, exporting.copied(arguments))
        stored = kernel_results(memory, reference, nodes)
        judge = judged_roughly if precision else judged_closely
        kernels, layers, comparing, noise = judge(method, reference, stored, tolerance)
        args, kwargs = exporting.copied(arguments)
        ours = CallEffects(
            twin(*args, **kwargs), twin.signature.flatten(args, kwargs)[0], twin.buffers
        )
        outputs = tuple(
            compare_effects(twin, ours, theirs, *noise_in_effects(exported, noise), comparing)
        )
    return Report((*stale, *outputs), kernels, notes, layers)


def _require_meaningful(program: Any, model: Any, kwargs: Any, tolerance: Any) -> None:
    if not isinstance(program, Program | Method):
        raise InputError(
            "check takes a program from npucc.compile or npucc.load, and then its model; "
            f"the first argument is a {type(program).__name__}"
        )
    if isinstance(model, Program | Method) or not (
        callable(model) or isinstance(model, ExportedProgram)
    ):
        raise InputError(
            "the model must be a module, a function or an exported program, "
            f"not a {type(model).__name__}"
        )
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(x, str) for x in kwargs or ()):
        raise InputError(f"kwargs must map names to arguments, but is a {type(kwargs).__name__}")
    is_number = isinstance(tolerance, numbers.Real)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise OptionError(f"the tolerance must be a finite number, 0 or more, not {tolerance!r}")


@contextlib.contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except NpuccError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the model failed on the program's arguments with {cause}") from error


def _as_exported(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """As tensors, and by position or by name just as when the model was exported."""
    signature = method.signature
    inputs, _ = signature.flatten(args, kwargs)
    arrays, tensors = method.arrays_for(inputs), {}
    for position, value in zip(method.plan.inputs, inputs):
        buffer = method.plan.buffers[position]
        arrays.require_dtype(buffer.name, value, buffer.dtype)
        if not isinstance(value, torch.Tensor):
            native = np.array(value, numpy_dtype(buffer.dtype))
            tensors[id(value)] = Tensors().from_numpy(native)
    given = tree_map_only(
        object, lambda leaf: tensors.get(id(leaf), leaf), signature.by_name(args, kwargs)
    )
    return signature.as_exported(given)


def _reference(
    method: Method, plan: Plan, exported: ExportedProgram, arguments: Arguments
) -> tuple[Reference, dict[str, Node]]:
    """Eager's values for the results and for what the program keeps in memory, and their keys."""
    kept = {buffer.value for buffer in plan.buffers}
    nodes = {
        key: node for node, key in provenance.value_keys(exported.graph).items() if key in kept
    }
    given = method.signature.parameters.values(method.signature.by_name(*arguments))
    wanted = {*nodes.values(), *exported.graph.output_node().all_input_nodes}
    return Reference(exported, given, wanted), nodes
