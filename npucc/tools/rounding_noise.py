"""Runs eager with about as much noise in its products as a reduced precision brings."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from npucc.aot.following import CONVOLUTION, Follower, operand_places
from npucc.capture import nodes
from npucc.passes.precision.products import is_within
from npucc.torch_internals.pytree import tree_map_only

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_EMBEDDING = torch.ops.aten.embedding.default
_HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}

EVEN_NOISE = 1 / math.sqrt(12)
"""The root mean square of a rounding error, in steps."""

_CREST, _PEAK = 4.0, 0.25  # a row's range once it is evened: by its typical or largest element
_NIBBLE_STEP = 0.3  # in typical weights


def rounds(node: Node) -> bool:
    is_product = bool(operand_places(node)) or node.target in (_ATTENTION, _EMBEDDING)
    return is_product or _hides_products(node)


def _hides_products(node: Node) -> bool:
    return nodes.op_name(node) == "npucc.recurrence"


class NoisyRun(Follower):
    """With no `precision` it is exact. `watch` sees each result, and gives what later ops read."""

    def __init__(
        self,
        weights: Iterable[torch.Tensor],
        precision: str | None,
        kept: Sequence[str],
        watch: Callable[[Node, Any], Any],
    ) -> None:
        super().__init__(weights)
        self._precision, self._kept, self._watch = precision, kept, watch
        self._generator = torch.Generator().manual_seed(0)

    def arguments(self, node: Node, args: list[Any]) -> list[Any]:
        if _hides_products(node) and self._is_reduced(node):
            return list(tree_map_only(torch.Tensor, functools.partial(self._matrix, node), args))
        places = range(3) if node.target is _ATTENTION else operand_places(node)
        if places and self._is_reduced(node):
            has_weight = any(args[place] in self.sources for place in places)
            for place in places:
                is_right = place == places[1] and node.target is not CONVOLUTION
                half = None if has_weight else torch.bfloat16  # the most that integers bring them
                args[place] = self._rounded(node, args[place], -2 if is_right else -1, half)
        return args

    def result(self, node: Node, value: Any) -> Any:
        if node.target is _EMBEDDING and self._is_reduced(node):
            value = self._rounded(node, value, -1)
        return self._watch(node, value)

    def shaken(self, value: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """As if it were rounded to multiples of `steps`."""
        noise = torch.randn(value.shape, generator=self._generator) * EVEN_NOISE
        return torch.empty_like(value).copy_(value + noise * steps)

    def _is_reduced(self, node: Node) -> bool:
        return self._precision is not None and not is_within(nodes.module_path(node), self._kept)

    def _matrix(self, node: Node, value: torch.Tensor) -> torch.Tensor:
        """Twice, for the operand that it meets out of sight."""
        is_matrix = value in self.sources and value.ndim == 2
        return self._rounded(node, self._rounded(node, value, -1), -1) if is_matrix else value

    def _rounded(
        self, node: Node, value: torch.Tensor, depth: int, half: torch.dtype | None = None
    ) -> torch.Tensor:
        if not value.is_floating_point() or not value.numel():
            return value
        size = value.abs().float()
        if half := _HALVES.get(str(self._precision), half):
            form = torch.finfo(half)
            steps = size.clamp(min=form.smallest_normal) * form.eps
            return self.shaken(value, steps.where(size < form.max, math.nan))
        if node.target is CONVOLUTION:
            return self.shaken(value, size.amax([*range(1, size.ndim)], keepdim=True) / 127)
        peak = size.amax(depth, keepdim=True).clamp(min=torch.finfo().smallest_normal)
        typical = (size / peak).square().mean(depth, keepdim=True).sqrt() * peak
        if self._precision == "int4" and value in self.sources:
            return self.shaken(value, typical * _NIBBLE_STEP)
        return self.shaken(value, torch.maximum(typical * _CREST, peak * _PEAK) / 127)
