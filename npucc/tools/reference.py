"""Eager's value for each tensor of a model, and how much of that value is rounding."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate

from npucc.aot import exporting

_SHAKE = 2.0**-30
_FEW = 32  # among more values than this, a zero is judged by its neighbours


class Reference:
    """Runs a functional graph op by op, and again in another precision, to measure its rounding.

    `values` and `noise` have those of the `wanted` nodes that are tensors.
    """

    def __init__(
        self, exported: ExportedProgram, arguments: Sequence[Any], wanted: Collection[Node]
    ) -> None:
        given = iter(arguments)
        self.module, self._wanted = exported.graph_module, wanted
        self.inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else exporting.weight(exported, spec)
            for spec in exported.graph_signature.input_specs
        ]
        specs = exported.graph_signature
        written = {*specs.buffers_to_mutate.values(), None}
        self.weights = [
            x for x, spec in zip(self.inputs, specs.input_specs) if spec.target not in written
        ]
        self.values: dict[Node, torch.Tensor] = {}
        self.noise: dict[Node, torch.Tensor] = {}
        self._run(self.values.__setitem__, precision=None)
        dtypes = {value.dtype for value in self.values.values() if value.is_floating_point()}
        for precision in set(map(_other_precision, dtypes)):
            # Some graphs have no other precision, such as one that looks at a float's bits.
            with contextlib.suppress(RuntimeError, IndexError):
                self._run(self._measure, precision)
        if bare := [node for node, value in self.values.items() if _has_bare_zeros(value)]:
            with contextlib.suppress(RuntimeError, IndexError):
                self._measure_by_shaking(bare)

    def _measure_by_shaking(self, nodes: Collection[Node]) -> None:
        """A zero may be exact in both precisions by luck. See what each op's rounding could do."""

        def shaken(amount: float, seed: int) -> dict[Node, torch.Tensor]:
            generator, found = torch.Generator().manual_seed(seed), dict[Node, torch.Tensor]()

            def shake(value: torch.Tensor) -> torch.Tensor:
                factors = torch.empty_like(value).normal_(1, amount, generator=generator)
                return value * factors

            self._run(found.__setitem__, torch.float64, shake)
            return found

        still = shaken(0, 0)
        for seed in range(2):
            little, much = shaken(_SHAKE / 1024, seed), shaken(_SHAKE, seed)
            for node in (each for each in nodes if much[each].shape == self.values[each].shape):
                near, far = ((each[node] - still[node]).abs() for each in (little, much))
                far = far.where(far > 16 * near, 0)  # a step, as of floor, is no rounding
                eps = min(torch.finfo(self.values[node].dtype).eps, torch.finfo(torch.float32).eps)
                self.noise[node] = (far * (eps / _SHAKE)).fmax(self.noise.get(node, far * 0))

    def _measure(self, node: Node, other: torch.Tensor) -> None:
        value = self.values[node]
        is_twin = value.is_floating_point() and other.dtype == _other_precision(value.dtype)
        if is_twin and other.shape == value.shape:
            noise = (value.double() - other.double()).abs()
            if value.dtype == torch.float64 and noise.numel():
                # That is float32's rounding. Scaled down, it is float64's, except where float32
                # lost a value altogether; so the largest stands for all.
                finer = torch.finfo(value.dtype).eps / torch.finfo(other.dtype).eps
                self.noise[node] = noise.clamp(max=noise.nan_to_num(0, 0).max().item() * finer)
            else:
                self.noise[node] = noise.float()

    def _run(
        self,
        record: Callable[[Node, torch.Tensor], None],
        precision: torch.dtype | None,
        shake: Callable[[torch.Tensor], torch.Tensor] = lambda operand: operand,
    ) -> None:
        wanted = self._wanted

        def converted(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return value.to(precision or value.dtype)
            is_float_type = isinstance(value, torch.dtype) and value.is_floating_point
            return precision if precision and is_float_type else value

        def operand(value: Any) -> Any:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return shake(converted(value)) if is_float else converted(value)

        class Recorder(Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                return super().call_function(target, *map_aggregate((args, kwargs), operand))

            def run_node(self, node: Node) -> Any:
                value = super().run_node(node)
                if node in wanted and isinstance(value, torch.Tensor):
                    record(node, converted(value))
                return value

        Recorder(self.module).run(*self.inputs)


def _other_precision(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else torch.float64


def _has_bare_zeros(value: torch.Tensor) -> bool:
    zeros = int((value == 0).sum()) if value.is_floating_point() else 0
    return zeros > 0 and (zeros == value.numel() or value.numel() <= _FEW)
