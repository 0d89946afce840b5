"""The Python mirror of functions in the `npu` dialect, before and after fusion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from npucc.dialects.index import Index, Size
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Origin, Stage
from npucc.dialects.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """Stages in an order in which they can run.

    Inputs and outputs have strides. Each output is the result of a stage, listed once. A pass may
    reshape them, but keeps their order and where each element lies in memory.

    A kernel is a graph whose stages all have the same first `shared` axes, and read each other's
    results only at their own position on those. So each tile of them can run by itself.

    Each of `writes` is the number of an output, and that of the input whose new value it is. The
    two are laid out alike. `tie-results` turns them into tied stages.
    """

    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[Size, ...] = ()
    name: str = "main"
    shared: int | None = None
    writes: tuple[tuple[int, int], ...] = ()

    @cached_property
    def producers(self) -> dict[Tensor, Stage]:
        return {stage.result: stage for stage in self.stages}

    @cached_property
    def consumers(self) -> dict[Tensor, list[Stage]]:
        users = defaultdict(list)
        for stage in self.stages:
            for tensor in stage.operands:
                users[tensor].append(stage)
        return users

    @cached_property
    def ties(self) -> dict[Tensor, Tensor]:
        """Each tied result, and the tensor whose memory it takes."""
        return {stage.result: stage.tied for stage in self.stages if stage.tied is not None}

    def sources_of(self, stages: Iterable[Stage]) -> set[Tensor]:
        """The results of these stages, and all that they are made from."""
        needed = {stage.result for stage in stages}
        for stage in reversed(self.stages):
            if stage.result in needed:
                needed.update(stage.operands)
        return needed

    def downstream_of(self, first: Stage) -> set[Stage]:
        """This stage, and all that are made from it."""
        made = {first.result}
        for stage in self.stages:
            if not made.isdisjoint(stage.operands):
                made.add(stage.result)
        return {self.producers[tensor] for tensor in made}

    def with_stages(self, stages: Iterable[Stage]) -> Graph:
        """This graph with other stages, less those that no output needs."""
        needed, kept = set(self.outputs), []
        for stage in reversed(list(stages)):
            if stage.result in needed:
                needed.update(stage.operands)
                kept.append(stage)
        return replace(self, stages=tuple(reversed(kept)))

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for graphs that compute the same thing, whatever their names."""
        tensors = {t: n for n, t in enumerate((*self.inputs, *self.producers))}
        nodes: dict[Scalar, int] = {}
        body: list[Hashable] = [(t.shape, t.dtype, t.strides) for t in tensors]
        for stage in self.stages:
            for node in stage.nodes:
                detail: Any = repr(node.detail) if node.op == "const" else node.detail
                if node.op == "read":
                    detail = tensors[detail.tensor], detail.indices, detail.guards, detail.lookups
                body.append((node.op, node.dtype, tuple(nodes[arg] for arg in node.args), detail))
                nodes[node] = len(body)
            form = stage.kind, stage.reduced, stage.combiner, stage.where, stage.along, stage.tiles
            values = tuple(nodes[value] for value in stage.values)
            body.append((form, stage.loop, stage.tied and tensors[stage.tied], values))
        return self.shared, tuple(tensors[output] for output in self.outputs), tuple(body)


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel, whose inputs and outputs are views of `operands` and `results`.

    With an `offset`, the kernel's tied result is a part of the launch's, which starts that many
    elements in. The rest keeps the operand's values.
    """

    kernel: Graph
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    origins: tuple[Origin, ...] = ()
    offset: Index | None = None

    @cached_property
    def ties(self) -> dict[Tensor, Tensor]:
        """Each tied result, and the operand whose memory it takes."""
        kernel = self.kernel
        outside = dict(zip((*kernel.inputs, *kernel.outputs), (*self.operands, *self.results)))
        return {outside[result]: outside[operand] for result, operand in kernel.ties.items()}


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """A graph after fusion. Launches of identical kernels share one `Graph` object."""

    inputs: tuple[Tensor, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[Size, ...] = ()
    name: str = "main"

    @property
    def kernels(self) -> tuple[Graph, ...]:
        return tuple(dict.fromkeys(launch.kernel for launch in self.launches))

    @property
    def unwritten(self) -> tuple[Tensor, ...]:
        """The tensors in use that have no elements, and so need no launch."""
        written = {*self.inputs, *(tensor for each in self.launches for tensor in each.results)}
        used = (*(tensor for each in self.launches for tensor in each.operands), *self.outputs)
        return tuple(dict.fromkeys(t for t in used if t not in written and t.volume == 0))
