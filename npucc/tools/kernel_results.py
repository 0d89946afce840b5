"""Runs a program launch by launch, and judges each result by eager's value for it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from npucc.aot import provenance
from npucc.method import Method
from npucc.runtime.control import Control
from npucc.runtime.plan import PlannedLaunch, SourceOp
from npucc.tensors import Tensors
from npucc.tools.call_memory import CallMemory
from npucc.tools.comparison import Comparison, KernelComparison, LayerError, compare
from npucc.tools.layer_errors import LayerErrors, compare_roughly
from npucc.tools.reference import Reference

Comparing = Callable[[str, Any, Any, Any], Comparison]
"""Takes a name, the program's value, eager's, and what tells the rounding that it may have."""


class KernelResult(NamedTuple):
    """A kernel's result, valid until the next. It has no `node` if eager never computes it."""

    kernel: str
    origin: SourceOp
    node: Node | None = None
    value: Any = None


class Judgement(NamedTuple):
    kernels: Sequence[KernelComparison]
    layers: Sequence[LayerError]
    comparing: Comparing
    noise: Mapping[Node, torch.Tensor]


def judged_closely(
    method: Method, reference: Reference, stored: Iterable[KernelResult], tolerance: float | None
) -> Judgement:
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
    return Judgement(kernels, (), comparing, reference.noise)


def judged_roughly(
    method: Method, reference: Reference, stored: Iterable[KernelResult], tolerance: float | None
) -> Judgement:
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
    return Judgement(kernels, list(errors.ranked()), comparing, errors.noisy)


def kernel_results(
    memory: CallMemory, reference: Reference, nodes: Mapping[str, Node]
) -> Iterator[KernelResult]:
    """A branch or a loop counts as one kernel, since eager's values inside it are not kept."""
    plan = memory.plan

    def rows(name: str, buffers: Iterable[int], launch: PlannedLaunch) -> list[KernelResult]:
        found = []
        for buffer in buffers:
            got, node = memory.array(buffer), nodes.get(plan.buffers[buffer].value)
            if node and got.size == (value := reference.values[node]).numel():
                found.append(
                    KernelResult(name, provenance.origin(node), node, got.reshape(value.shape))
                )
        last = launch.origins[-1] if launch.origins else SourceOp("", "", "")
        return found or [KernelResult(name, last)]

    def made_in(control: Control) -> dict[int, None]:
        inside = plan.launches[control.start : control.end]
        made = (buffer for launch in inside for buffer in launch.results)
        return dict.fromkeys(memory.layout.parts.get(buffer, [buffer])[0] for buffer in made)

    waiting = deque(plan.controls)
    unfinished = {buffer for control in waiting for buffer in made_in(control)}
    for number in itertools.chain(memory.launches("checking"), [len(plan.launches)]):
        while waiting and number >= waiting[0].end:
            control = waiting.popleft()
            yield from rows(control.kind, made_in(control), plan.launches[control.tested_at - 1])
        for launch in plan.launches[number : number + 1]:
            memory.run(number)
            if not waiting or number < waiting[0].start:
                results = (buffer for buffer in launch.results if buffer not in unfinished)
                yield from rows(plan.kernels[launch.kernel].name, results, launch)
