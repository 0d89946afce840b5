"""Describes an artifact without running it."""

import dataclasses
from collections import Counter
from typing import Any

from npucc.runtime.artifact import Artifact
from npucc.runtime.plan import GlobalBuffer, PlannedLaunch
from npucc.tools.tables import byte_count, printable


def op_names(launch: PlannedLaunch) -> list[str]:
    return [origin.op for origin in launch.origins]


def op_summary(launch: PlannedLaunch) -> str:
    """Such as `add x2, native_layer_norm`."""
    counts = Counter(name.split(".")[1] if "." in name else name for name in op_names(launch))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def as_json(artifact: Artifact) -> dict[str, Any]:
    """Byte counts are for the sizes that the program was compiled with."""
    plan = artifact.plan
    layout = plan.layout(artifact.signature.example_sizes)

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
        "target": plan.target,
        "machine": plan.machine and dataclasses.asdict(plan.machine),
        "sizes": list(map(dataclasses.asdict, plan.sizes)),
        "inputs": tensors(plan.inputs),
        "outputs": tensors(plan.outputs),
        "weight_bytes": sum(data.nbytes for data in artifact.constants.values()),
        "arena_bytes": layout.arena_bytes,
        "distinct_kernels": len(plan.kernels),
        "kernels": kernels,
    }


def as_text(artifact: Artifact) -> str:
    facts, plan = as_json(artifact), artifact.plan
    architecture = f" ({plan.machine.architecture})" if plan.machine else ""
    lines = [f"target   {plan.target}{architecture}"]
    for position, size in enumerate(plan.sizes):
        lines.append(f"size     s{position} = {size.expression or f'{size.name}, in {size.range}'}")
    lines += [f"input    {each['name']}: {_type(each)}" for each in facts["inputs"]]
    lines += [f"output   {each['name']}: {_type(each)}" for each in facts["outputs"]]
    lines.append(f"weights  {byte_count(facts['weight_bytes'])}")
    lines.append(f"arena    {byte_count(facts['arena_bytes'])}")
    lines.append(f"kernels  {len(plan.kernels)} distinct, in {len(plan.launches)} launches")
    for kernel in facts["kernels"]:
        results, scratch = ", ".join(map(_type, kernel["results"])), kernel["scratch_bytes"]
        lines += ["", f"{kernel['name']} -> {results}"]
        tiles = kernel.get("tile_sizes", [])
        lines.append(f"  tile sizes {tiles}, scratchpad {byte_count(scratch)}")
        lines += [f"  {'  '.join(filter(None, origin.values()))}" for origin in kernel["origins"]]
    return "\n".join(map(printable, lines))


def _tensor(buffer: GlobalBuffer) -> dict[str, Any]:
    return {"name": buffer.name, "dtype": buffer.dtype, "shape": list(buffer.shape)}


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"
