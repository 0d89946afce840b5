"""`npucc.compile`."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from npucc import progress
from npucc.aot import exporting, misuse, provenance
from npucc.aot.assignments import refuse_shared_assignments
from npucc.aot.boundary import Boundary, plan_results
from npucc.aot.branches import Branches
from npucc.aot.calibration import Calibration, Samples, by_method
from npucc.aot.one_token import OneToken
from npucc.aot.sharing import SharedState
from npucc.aot.tied_tables import tables_in_part
from npucc.aot.written_strides import keep_written_strides
from npucc.capture import Captured, nodes
from npucc.capture.importer import capture
from npucc.compiler.driver import Constants, compile_to_plan
from npucc.compiler.garbage import collecting_rarely
from npucc.compiler.options import Precision, chosen_precision, chosen_target, require_modules
from npucc.compiler.weights import Weights
from npucc.dialects.targets import Target
from npucc.program import Program
from npucc.runtime.artifact import DEFAULT_METHOD, Artifact, CompiledMethod
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Condition, Signature
from npucc.runtime.zeros import compacted
from npucc.torch_internals.exported_programs import tracing_lock
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE


@progress.working("tracing")
def compile(
    model: exporting.Model | Mapping[str, ExportedProgram],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    target: str = "cpu",
    dynamic_shapes: Any = None,
    *,
    cpu: str | None = None,
    precision: str | None = None,
    calibration: Samples | Mapping[str, Samples] | None = None,
    keep_float32: Iterable[str] = (),
) -> Program:
    """Compile a module or function for arguments like these, or compile an exported program.

    A dict of exported programs becomes one program with those methods. They share weights, and the
    buffers that their modules share.

    The program has its own copy of the weights. `dynamic_shapes` is as for `torch.export.export`.
    `cpu` builds for other machines than this, such as "x86-64-v3". An op that has no lowering
    raises `UnsupportedError`, which lists every such op with its source line.

    `precision` is "bf16", "f16", "int8" or "int4", for all but the modules that `keep_float32`
    names. `calibration` has the arguments of some typical calls, for each method if there are
    several, from which convolutions take fixed scales.
    """
    args = exporting.as_tuple(args)
    misuse.check_call(model, args, kwargs, dynamic_shapes)
    chosen = chosen_target(target, cpu)
    models: Mapping[str, Any] = model if misuse.is_methods(model) else {DEFAULT_METHOD: model}
    reduced = chosen_precision(precision, keep_float32, calibration is not None, chosen)
    samples = {} if calibration is None else by_method(calibration, list(models))
    traced, imported = {}, {}
    with tracing_lock, collecting_rarely():
        for name, each in models.items():
            with misuse.naming(name, models):
                traced[name] = _traced(each, args, kwargs or {}, dynamic_shapes)
        refuse_shared_assignments({name: each.original for name, each in traced.items()})
        state = SharedState({name: each.exported for name, each in traced.items()})
        for name in models:
            with misuse.naming(name, models):
                imported[name] = _imported(traced[name], chosen, state.places[name])
    kept = reduced.kept if reduced else ()
    if kept:
        require_modules(
            kept, {x for each in traced.values() for x in provenance.modules(each.exported)}
        )
    measured = Calibration()
    for name, some in samples.items():
        with misuse.naming(name, models), progress.working("calibrating"):
            measured.observe(imported[name].exported, imported[name].boundary, some)
    store, methods = Weights(), []
    tables = tables_in_part([each.exported for each in traced.values()])
    keys: dict[int, tuple[int, np.ndarray]] = {}  # by the identity of each distinct constant
    for name in models:
        with misuse.naming(name, models):
            signature, compiled = _compiled(
                imported[name], chosen, reduced, measured, store, tables
            )
        constants = tuple(
            tuple(keys.setdefault(id(data[n]), (len(keys), data[n]))[0] for n in plan.constants)
            for plan, data in compiled
        )
        *narrower, plan = (plan for plan, _ in compiled)
        places = tuple(state.places[name][buffer] for buffer in signature.state)
        methods.append(
            CompiledMethod(
                name, signature, plan, constants, places, tuple(narrower), precision or "", kept
            )
        )
    weights = {key: compacted(data) for key, data in keys.values()}
    specs = {name: each.exported.call_spec.out_spec for name, each in traced.items()}
    return Program(Artifact(tuple(methods), weights, state.storages()), result_specs=specs)


class _Traced(NamedTuple):
    original: ExportedProgram
    exported: ExportedProgram
    """The same, as a functional graph of ops that have lowerings."""
    branches: Branches | None


class _Imported(NamedTuple):
    exported: ExportedProgram
    captured: Captured
    boundary: Boundary
    conditions: Sequence[Condition]
    one_token: OneToken | None


def _traced(
    model: exporting.Model, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> _Traced:
    if isinstance(model, ExportedProgram):
        branches, example = None, model.example_inputs
    else:
        example = args, dict(kwargs)
        branches = Branches(
            functools.partial(exporting.export, model, args, kwargs, dynamic_shapes)
        )
        model = branches.exported
    exported = exporting.functional(model)
    keep_written_strides(model, exported, example)
    _return_assertions(exported.graph)
    return _Traced(model, exported, branches)


def _imported(traced: _Traced, target: Target, state: Container[str]) -> _Imported:
    original, exported, branches = traced
    captured = capture(exported.graph, target, results := plan_results(exported))
    boundary = Boundary(original, exported, captured, state)
    one_token = OneToken.of(exported.graph, results, captured, target)
    return _Imported(exported, captured, boundary, boundary.conditions(branches), one_token)


def _compiled(
    imported: _Imported,
    target: Target,
    precision: Precision | None,
    measured: Calibration,
    store: Weights,
    tables: Container[int],
) -> tuple[Signature, list[tuple[Plan, Constants]]]:
    """A method's signature and its plans, of which the last is the general one."""
    exported, captured, boundary, conditions, one_token = imported
    position = {spec.arg.name: at for at, spec in enumerate(boundary.tensors)}
    weights = {position[x.arg.name]: exporting.weight(exported, x) for x in boundary.weights}
    tied = [at for at, x in weights.items() if x.ndim == 2 and x.data_ptr() in tables]
    if precision:
        found = {at: measured.statistics_for(weight) for at, weight in weights.items()}
        precision = replace(
            precision, statistics={at: x for at, x in found.items() if x is not None}
        )

    def planned(captured: Captured) -> tuple[Plan, Signature, Constants]:
        plan, constants = compile_to_plan(captured, target, weights, store, precision, tied)
        plan = provenance.with_value_keys(plan, exported.graph)
        return *boundary.attach(plan, conditions), constants

    general, signature, constants = planned(captured)
    if one_token is None or not one_token.is_allowed(signature, general):
        return signature, [(general, constants)]
    plan, _, own = planned(one_token.captured)
    return signature, [(one_token.narrowed(plan), own), (general, constants)]


def _return_assertions(graph: torch.fx.Graph) -> None:
    """Make each assertion about data an extra result, since only those are computed."""
    assertions = graph.find_nodes(op="call_function", target=ASSERT_WITH_MESSAGE)
    for node in assertions:
        node.target = torch.ops.aten._functional_assert_async.msg
        node.args, node.meta["val"] = (*node.args, None), nodes.value(nodes.parent(node))
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((*results, *assertions),)
