"""Compares a program with eager torch, and finds the first kernel that differs."""

import contextlib
import functools
import itertools
import math
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node

from npucc.aot import exporting, misuse, provenance
from npucc.compiler.progress import Progress, silently
from npucc.method import Method
from npucc.program import Program, method_of
from npucc.runtime.arrays import numpy_dtype
from npucc.runtime.control import Control
from npucc.runtime.errors import InputError, NpuccError, OptionError
from npucc.runtime.plan import Plan, PlannedLaunch, SourceOp
from npucc.runtime.signature import GENERATOR, Signature
from npucc.tensors import Tensors
from npucc.tools.call_memory import CallMemory
from npucc.tools.comparison import Comparison, KernelComparison, LayerError, Report, compare
from npucc.tools.layer_errors import LayerErrors, compare_roughly
from npucc.tools.reference import Reference
from npucc.tools.sequences import check_calls
from npucc.tools.snapshots import preserved
from npucc.torch_internals.pytree import tree_map_only

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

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

Comparing = Callable[[str, Any, Any, Any], Comparison]
"""Takes a name, the program's value, eager's, and what tells the rounding that it may have."""


class _Stored(NamedTuple):
    """A kernel's result, valid until the next. It has no `node` if eager never computes it."""

    kernel: str
    origin: SourceOp
    node: Node | None = None
    value: Any = None


class _Judgement(NamedTuple):
    kernels: Sequence[KernelComparison]
    layers: Sequence[LayerError]
    comparing: Comparing
    noise: Mapping[Node, torch.Tensor]


class _Effects(NamedTuple):
    """What one call returned, and what its array arguments and buffers held afterwards."""

    result: Any
    inputs: list[torch.Tensor]
    buffers: Mapping[str, Any]


def check(
    program: Program | Method,
    model: exporting.Model | Mapping[str, exporting.Model],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    calls: Sequence[Sequence[Any]] | None = None,
    tolerance: float | None = None,
    progress: Progress = silently,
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
        check_one = functools.partial(check, tolerance=tolerance, progress=progress)
        return check_calls(check_one, program, model, calls)
    _require_meaningful(program, model, kwargs, tolerance)
    assert not isinstance(model, Mapping) or callable(model)
    misuse.check_progress(progress)
    method = method_of(program)
    arguments = _as_exported(method, exporting.as_tuple(args), kwargs or {})
    eager = model.module() if isinstance(model, ExportedProgram) else model
    twin = _with_buffers_of(eager, method)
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
                theirs = _eager_effects(eager, method.signature, exporting.copied(arguments))
            with preserved(eager):
                if not isinstance(model, ExportedProgram):
                    model = exporting.export(model, *arguments)
            with preserved(eager):
                exported = exporting.functional(model)
                reference, nodes = _reference(method, memory.plan, exported, arguments)
            if GENERATOR in method.signature.state:
                notes.append(_SAME_DRAWS)
                with preserved(seeded := exported.module()):
                    theirs = _eager_effects(seeded, method.signature, exporting.copied(arguments))
        stored = _stored(memory, reference, nodes, progress)
        judge = _roughly if precision else _closely
        kernels, layers, comparing, noise = judge(method, reference, stored, tolerance)
        args, kwargs = exporting.copied(arguments)
        ours = _Effects(
            twin(*args, **kwargs), twin.signature.flatten(args, kwargs)[0], twin.buffers
        )
        outputs = tuple(_outputs(twin, ours, theirs, *_noise(exported, noise), comparing))
    return Report((*stale, *outputs), kernels, notes, layers)


def _closely(
    method: Method, reference: Reference, stored: Iterable[_Stored], tolerance: float | None
) -> _Judgement:
    def comparing(name: str, got: Any, expected: Any, noise: Any) -> Comparison:
        return compare(name, got, expected, tolerance, noise)

    kernels = [
        KernelComparison(
            name,
            origin,
            comparing(name, got, reference.values[node], reference.noise.get(node))
            if node
            else None,
        )
        for name, origin, node, got in stored
    ]
    return _Judgement(kernels, (), comparing, reference.noise)


def _roughly(
    method: Method, reference: Reference, stored: Iterable[_Stored], tolerance: float | None
) -> _Judgement:
    def comparing(name: str, got: Any, expected: Any, noisy: Any) -> Comparison:
        return compare_roughly(name, got, expected, tolerance, noisy)

    rows, held = [], dict[Node, torch.Tensor]()
    for name, origin, node, got in stored:
        rows.append((name, origin, node))
        if node and (node not in held or held[node].itemsize < got.itemsize):
            held[node] = Tensors().from_numpy(got.copy())
    errors = LayerErrors(method.compiled, reference, held)
    kernels = [
        KernelComparison(name, at, errors.comparisons.get(x) if x else None) for name, at, x in rows
    ]
    return _Judgement(kernels, list(errors.ranked()), comparing, errors.noisy)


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


def _with_buffers_of(model: Callable[..., Any], method: Method) -> Method:
    """A copy that starts where the model is, however often either has been called."""
    twin = method.on(method.state.copy())
    twin.state.seed(0)  # as the generator of an exported program starts
    for name, ours in twin.buffers.items():
        theirs = _attribute(model, name)
        if not isinstance(theirs, torch.Tensor):
            raise InputError(f"the program has a buffer {name}, but the model has none")
        found = Tensors().dtype_of(name, theirs), tuple(theirs.shape)
        if found != (expected := (ours.dtype.name, ours.shape)):
            raise InputError(f"{name} is {expected} in the program, but {found} in the model")
        np.copyto(ours, Tensors().as_numpy(theirs))
    return twin


def _attribute(model: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(model)


def _eager_effects(
    model: Callable[..., Any], signature: Signature, arguments: Arguments
) -> _Effects:
    """Its buffers are the program's, and any other that the call changed."""
    before = exporting.copied(
        dict(model.named_buffers()) if isinstance(model, torch.nn.Module) else {}
    )
    result = model(*arguments[0], **arguments[1])
    result = tree_map_only(deque, list, result, is_leaf=lambda part: isinstance(part, deque))
    changed = [
        name
        for name in before
        if not compare(name, _attribute(model, name), before[name], 0).passed
    ]
    buffers = {name: _attribute(model, name) for name in (*signature.state, *changed)}
    shared = {id(buffers[name]) for name in signature.state}  # one buffer may have several names
    buffers = {
        name: each
        for name, each in buffers.items()
        if name != GENERATOR and (name in signature.state or id(each) not in shared)
    }
    return _Effects(
        exporting.copied(result), signature.flatten(*arguments)[0], exporting.copied(buffers)
    )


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


def _noise(
    exported: ExportedProgram, noises: Mapping[Node, torch.Tensor]
) -> tuple[list[Any], dict[Any, Any]]:
    """Eager's rounding in each leaf of the result, and in what it mutates: by position or name."""
    signature = exported.graph_signature
    user = [
        spec.arg.name
        for spec in signature.input_specs
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]
    results, mutated = [], {}
    values: Any = exported.graph.output_node().args[0]
    for value, spec in zip(values, signature.output_specs):
        noise = noises.get(value)
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(noise)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            mutated[user.index(str(spec.target))] = noise
        else:
            mutated[spec.target] = noise
    return results, mutated


def _outputs(
    method: Method,
    ours: _Effects,
    theirs: _Effects,
    result_noise: Sequence[Any],
    mutation_noise: Mapping[int | str, Any],
    comparing: Comparing,
) -> Iterator[Comparison]:
    signature, plan = method.signature, method.plan
    try:
        expected = signature.result.values(theirs.result, "the model's result")
    except InputError as error:
        yield Comparison.mismatch(str(error))
    else:
        noises = itertools.chain(result_noise, itertools.repeat(None))
        pairs = zip(signature.result.values(ours.result), expected, noises)
        for (name, _), (our, their, noise) in zip(signature.result_names(), pairs):
            yield comparing(name, our, their, noise)
    mutated = {position for position, _ in signature.mutations}
    for position, (our, their) in enumerate(zip(ours.inputs, theirs.inputs)):
        name = plan.buffers[plan.inputs[position]].name
        comparison = comparing(name, our, their, mutation_noise.get(position))
        if position in mutated or not comparison.passed:
            yield comparison
    for name, their in theirs.buffers.items():
        if name in ours.buffers:
            yield comparing(name, ours.buffers[name], their, mutation_noise.get(name))
        else:
            yield Comparison.mismatch(f"{name}, which only the model mutates")


def _stored(
    memory: CallMemory, reference: Reference, nodes: Mapping[str, Node], progress: Progress
) -> Iterator[_Stored]:
    """A branch or a loop counts as one kernel, since eager's values inside it are not kept."""
    plan = memory.plan

    def rows(name: str, buffers: Iterable[int], launch: PlannedLaunch) -> list[_Stored]:
        found = []
        for buffer in buffers:
            got, node = memory.array(buffer), nodes.get(plan.buffers[buffer].value)
            if node and got.size == (value := reference.values[node]).numel():
                found.append(_Stored(name, provenance.origin(node), node, got.reshape(value.shape)))
        last = launch.origins[-1] if launch.origins else SourceOp("", "", "")
        return found or [_Stored(name, last)]

    def made_in(control: Control) -> dict[int, None]:
        inside = plan.launches[control.start : control.end]
        made = (buffer for launch in inside for buffer in launch.results)
        return dict.fromkeys(memory.layout.parts.get(buffer, [buffer])[0] for buffer in made)

    waiting = deque(plan.controls)
    unfinished = {buffer for control in waiting for buffer in made_in(control)}
    for number in itertools.chain(memory.launches(progress, "checking"), [len(plan.launches)]):
        while waiting and number >= waiting[0].end:
            control = waiting.popleft()
            yield from rows(control.kind, made_in(control), plan.launches[control.tested_at - 1])
        for launch in plan.launches[number : number + 1]:
            memory.run(number)
            if not waiting or number < waiting[0].start:
                results = (buffer for buffer in launch.results if buffer not in unfinished)
                yield from rows(plan.kernels[launch.kernel].name, results, launch)
