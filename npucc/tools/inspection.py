"""Describes an artifact without running it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from npucc.runtime.artifact import Artifact, CompiledMethod
from npucc.runtime.plan import DynamicSize, GlobalBuffer, Plan, PlannedLaunch
from npucc.tools.tables import byte_count, printable, table

_KEYWORDS = {"if": ("if", "else"), "while": ("while", "do")}


def op_names(launch: PlannedLaunch) -> list[str]:
    return [origin.op for origin in launch.origins]


def op_summary(launch: PlannedLaunch) -> str:
    """Such as `add x2, native_layer_norm`."""
    counts = Counter(name.split(".")[1] if "." in name else name for name in op_names(launch))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def as_json(artifact: Artifact, method: str | None = None) -> dict[str, Any]:
    """One method's facts, or if there are several and none is named, each one's in `methods`.

    Byte counts are for the sizes that the program was compiled with.
    """
    methods = chosen_methods(artifact, method)
    plan = methods[0].plan
    shared = {
        "target": plan.target,
        "machine": plan.machine and dataclasses.asdict(plan.machine),
        "weight_bytes": artifact.weight_bytes,
        "weights": _weights(artifact, methods),
        "state_bytes": sum(each.nbytes for each in artifact.state),
    }
    facts = {each.name: _method_facts(each) for each in methods}
    return shared | (facts[methods[0].name] if len(methods) == 1 else {"methods": facts})


def as_text(artifact: Artifact, method: str | None = None) -> str:
    methods, facts = chosen_methods(artifact, method), as_json(artifact, method)
    architecture = f" ({facts['machine']['architecture']})" if facts["machine"] else ""
    lines = [f"target   {facts['target']}{architecture}"]
    lines.append(f"weights  {byte_count(facts['weight_bytes'])}")
    if artifact.state:
        lines.append(f"buffers  {byte_count(facts['state_bytes'])}")
    for each in methods:
        general = facts["methods"][each.name] if len(methods) > 1 else facts
        if len(artifact.methods) > 1:
            lines += ["", f"method   {each.name}"]
        if each.precision:
            but = f", but for {', '.join(each.kept_modules)}" if each.kept_modules else ""
            lines.append(f"reduced  to {each.precision}{but}")
        lines += _size_lines(each.plan.sizes)
        lines += [f"input    {x['name']}: {_type(x)}" for x in general["inputs"]]
        lines += [f"output   {x['name']}: {_type(x)}" for x in general["outputs"]]
        lines += _plan_lines(general)
        for plan, special in zip(each.plans, general["special_plans"]):
            ranges = ", ".join(f"{size.name} in {size.range}" for size in plan.free_sizes)
            lines += ["", f"plan     for {ranges}", *_plan_lines(special)]
    if facts["weights"]:
        rows = [[_type(x), byte_count(x["bytes"]), _few(x["modules"])] for x in facts["weights"]]
        lines += ["", *table(["weight", "size", "read by"], rows, ["size"]).splitlines()]
    return "\n".join(map(printable, lines))


def chosen_methods(artifact: Artifact, name: str | None) -> Sequence[CompiledMethod]:
    return artifact.methods if name is None else [artifact.method(name)]


def _method_facts(method: CompiledMethod) -> dict[str, Any]:
    *special, general = (_plan_facts(x, method.signature.example_sizes) for x in method.plans)
    reduced = {"precision": method.precision or None, "kept_modules": list(method.kept_modules)}
    return {"method": method.name, **reduced, **general, "special_plans": special}


def _weights(artifact: Artifact, methods: Sequence[CompiledMethod]) -> list[dict[str, Any]]:
    """Each as it is stored, once however many plans share it, with the modules of its kernels."""
    found: dict[int, dict[str, Any]] = {}
    for method in methods:
        plan_keys = zip(reversed(method.plans), reversed(method.constants))
        for plan, keys in ((plan, dict(zip(plan.constants, keys))) for plan, keys in plan_keys):
            for launch in plan.launches:
                for buffer in (each for each in launch.operands if each in keys):
                    nbytes = artifact.constants[keys[buffer]].nbytes
                    new = _tensor(plan.buffers[buffer]) | {"bytes": nbytes, "modules": []}
                    modules = found.setdefault(keys[buffer], new)["modules"]
                    modules[:] = dict.fromkeys([*modules, *_modules(launch)])
    return list(found.values())


def _few(names: Sequence[str]) -> str:
    return ", ".join([*names[:2], *([f"and {len(names) - 2} more"] if names[2:] else [])])


def _modules(launch: PlannedLaunch) -> Iterator[str]:
    return (origin.module for origin in launch.origins if origin.module)


def _plan_facts(plan: Plan, example: Sequence[int]) -> dict[str, Any]:
    """At the sizes in its ranges that are nearest to the example's."""
    layout = plan.layout(
        [
            max(size.lower, value if size.upper is None else min(value, size.upper))
            for size, value in zip(plan.free_sizes, example)
        ]
    )

    def tensors(buffers: tuple[int, ...]) -> list[dict[str, Any]]:
        return [_tensor(plan.buffers[buffer]) for buffer in buffers]

    kernels = []
    for launch in plan.launches:
        kernel = plan.kernels[launch.kernel]
        kernels.append(
            {
                "name": kernel.name,
                "ops": op_names(launch),
                "origins": list(map(dataclasses.asdict, launch.origins)),
                "operands": tensors(launch.operands),
                "results": tensors(launch.results),
                "files": {name: len(data) for name, data in kernel.files.items()},
                **kernel.properties,
                "scratch_bytes": layout.values[kernel.properties.get("scratch_bytes", 0)],
            }
        )
    return {
        "sizes": list(map(dataclasses.asdict, plan.sizes)),
        "inputs": tensors(plan.inputs),
        "outputs": tensors(plan.outputs),
        "arena_bytes": layout.arena_bytes,
        "distinct_kernels": len(plan.kernels),
        "kernels": kernels,
        "controls": list(map(dataclasses.asdict, plan.controls)),
    }


def _size_lines(sizes: Sequence[DynamicSize]) -> Iterator[str]:
    for position, size in enumerate(sizes):
        yield f"size     s{position} = {size.expression or f'{size.name}, in {size.range}'}"


def _plan_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"arena    {byte_count(facts['arena_bytes'])}"
    yield f"kernels  {facts['distinct_kernels']} distinct, in {len(facts['kernels'])} launches"
    yield from _step_lines(facts["kernels"], 0, len(facts["kernels"]), facts["controls"])


def _step_lines(kernels: list[Any], start: int, end: int, controls: list[Any]) -> Iterator[str]:
    for control in controls:
        yield from _launch_lines(kernels[start : control["start"]])
        first = control["start"], control["middle"], control["in_first"]
        second = control["middle"], control["end"], control["in_second"]
        for word, part in zip(_KEYWORDS[control["kind"]], (first, second)):
            yield from ("", word)
            yield from (line and f"    {line}" for line in _step_lines(kernels, *part))
        start = control["end"]
    yield from _launch_lines(kernels[start:end])


def _launch_lines(kernels: list[Any]) -> Iterator[str]:
    for kernel in kernels:
        results, scratch = ", ".join(map(_type, kernel["results"])), kernel["scratch_bytes"]
        yield from ("", f"{kernel['name']} -> {results}")
        tiles = f"tile sizes {kernel['tile_sizes']}, " if "tile_sizes" in kernel else ""
        yield f"  {tiles}scratchpad {byte_count(scratch)}"
        yield from (f"  {'  '.join(filter(None, each.values()))}" for each in kernel["origins"])


def _tensor(buffer: GlobalBuffer) -> dict[str, Any]:
    return {"name": buffer.name, "dtype": buffer.dtype, "shape": list(buffer.shape)}


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"
