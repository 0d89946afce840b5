"""Compiles a case, calls it, and says what went wrong."""

import logging
import warnings
from contextlib import contextmanager, suppress
from unittest import mock

import torch
import vendor

import npucc
from fuzz import reference
from fuzz.fences import fenced_kernels
from npucc.runtime.errors import InputError
from npucc.runtime.simulator.executor import Simulator


def failure(case):
    """None if the case passes."""
    if reference.first_results(case) is None:
        return "eager refuses the program"
    torch.compiler.reset()
    torch.set_num_threads(case.threads)
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            fenced_kernels(aligned="farthest_bytes" in case.target),
            _built_for_a_card(),
        ):
            compiled = (_ahead_of_time if case.ahead_of_time else _just_in_time)(case)
            for call in case.calls:
                # A program may refuse sizes that break what tracing assumed of its examples.
                with suppress(*[InputError] * (case.ahead_of_time and call > 0)):
                    got = reference.observe(compiled, case.arguments(call), case.gradients)
                    if found := reference.difference(case, call, got):
                        return found
    except Exception as error:
        if _refuses_gaps(case, error) or not _is_traceable(case):
            return None
        error = getattr(error, "inner_exception", error)
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    finally:
        logging.disable(logging.NOTSET)
    return None


def _refuses_gaps(case, error):
    """As the manual says, a model that sees an argument's layout takes none with gaps."""
    has_gaps = case.ahead_of_time and any(each.gaps for each in case.inputs)
    return has_gaps and isinstance(error, InputError) and "must have no gaps" in str(error)


def _is_traceable(case):
    """Whether torch itself captures the program, before any backend sees it."""
    torch.compiler.reset()
    try:
        for call in case.calls:
            torch.compile(case.function(), backend="eager", fullgraph=True)(*case.arguments(call))
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return True


@contextmanager
def _built_for_a_card():
    with mock.patch.object(
        Simulator, "__init__", autospec=True, side_effect=Simulator.__init__
    ) as start:
        yield
    for call in start.call_args_list:
        for kernel in call.args[1].kernels:
            vendor.built(kernel)


def _varying(given):
    return [dim for dim, sizes in enumerate(zip(*given.shapes)) if len(set(sizes)) > 1]


def _just_in_time(case):
    # torch cannot trace some ops on empty tensors, and then they may run in eager.
    empty = any(0 in shape for each in case.inputs for shape in each.shapes)
    options = {"target": case.target, "fallback": empty}
    compiled = torch.compile(case.function(), backend="npucc", fullgraph=True, options=options)

    def call(*arguments):
        for given, x in zip(case.inputs, arguments) if case.dynamic else ():
            torch._dynamo.maybe_mark_dynamic(x, _varying(given))
        return compiled(*arguments)

    return call


def _ahead_of_time(case):
    function, written = case.function(), "_(" in case.source
    constant = [each.weight and not written for each in case.inputs]
    examples = case.arguments(0)

    def passed(values):
        return tuple(x for x, is_constant in zip(values, constant) if not is_constant)

    def model(*arguments):
        rest = iter(arguments)
        return function(*(x if fixed else next(rest) for x, fixed in zip(examples, constant)))

    shapes = passed(dict.fromkeys(_varying(each), torch.export.Dim.AUTO) for each in case.inputs)
    program = npucc.compile(
        model,
        passed(examples),
        target=case.target,
        dynamic_shapes=(shapes,) if case.dynamic else None,
    )
    return lambda *arguments: program(*passed(arguments))
