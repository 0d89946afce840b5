"""Runs a model on sample arguments, to see what each product with a weight reads."""

import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from npucc.aot import exporting
from npucc.aot.boundary import Boundary
from npucc.aot.channels import ImageInput, MatrixInput
from npucc.aot.following import CONVOLUTION, Follower, operand_places
from npucc.capture import nodes
from npucc.runtime.errors import InputError, NpuccError, OptionError

Samples = Iterable[Any]
"""For each call, its arguments in order or by name."""


_COMPILED_IN = bool, int, float, str, type(None)


def by_method(
    calibration: Samples | Mapping[str, Samples], methods: Sequence[str]
) -> dict[str, Samples]:
    if not isinstance(calibration, Mapping):
        if len(methods) > 1:
            raise OptionError(
                "calibration for several methods must say whose it is, as in "
                f"{{{methods[0]!r}: [args, ...]}}"
            )
        calibration = {methods[0]: calibration}
    for name, samples in calibration.items():
        if name not in methods:
            known = ", ".join(map(repr, methods))
            raise OptionError(f"calibration names {name!r}, but the methods are {known}")
        if (
            not isinstance(samples, Iterable)
            or hasattr(samples, "dtype")
            or isinstance(samples, str)
        ):
            raise OptionError(
                "calibration must be a list that has the arguments of each sample call, "
                f"not a {type(samples).__name__}"
            )
    if not calibration:
        raise OptionError("calibration has no samples")
    return dict(calibration)


class Calibration:
    """What each product with a weight has read.

    It goes by the contents of the weight, so methods that share one still do once it is quantized.
    """

    def __init__(self) -> None:
        self._channels: dict[Hashable, ImageInput | MatrixInput] = {}
        self._keys: dict[torch.Tensor, Hashable] = {}

    def statistics_for(self, weight: torch.Tensor) -> torch.Tensor | None:
        """None if its products are better off finding all that they need in each call."""
        found = self._channels.get(_contents(weight)) if self._channels else None
        return None if found is None else found.statistics

    def observe(self, exported: ExportedProgram, boundary: Boundary, samples: Samples) -> None:
        """The samples are one sequence of calls: each finds the buffers as the last left them."""
        specs, module = exported.graph_signature, exported.graph_module
        held = {
            spec.target: exporting.weight(exported, spec)
            for spec in specs.input_specs
            if spec.kind != InputKind.USER_INPUT
        }
        weights = [held[spec.target] for spec in boundary.weights]
        number = 0
        for number, sample in enumerate(samples, start=1):
            try:
                given = _checked(sample, boundary)
                inputs = [held[x.target] if x.target else next(given) for x in specs.input_specs]
                results = _Observer(weights, self).run(module, inputs)
            except Exception as error:
                failure = f"the model fails on it with {type(error).__name__}: {error}"
                cause = error if isinstance(error, NpuccError) else failure
                raise InputError(f"calibration sample {number} does not fit: {cause}") from error
            for spec, result in zip(specs.output_specs, results):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    held[spec.target] = result
        if not number:
            raise OptionError("calibration has no samples")

    def add(self, weight: torch.Tensor, seen: ImageInput | MatrixInput) -> None:
        if weight not in self._keys:
            self._keys[weight] = _contents(weight)
        before = self._channels.get(key := self._keys[weight])
        self._channels[key] = seen if before is None else before.joined(seen)


class _Observer(Follower):
    def __init__(self, weights: Iterable[torch.Tensor], calibration: Calibration) -> None:
        super().__init__(weights)
        self._calibration = calibration

    def arguments(self, node: Node, args: list[Any]) -> list[Any]:
        if places := operand_places(node):
            self._record(node, *(args[place] for place in places))
        return args

    def _record(self, node: Node, left: torch.Tensor, right: torch.Tensor) -> None:
        convolves = node.target is CONVOLUTION
        if left in self.sources and not convolves:
            left, right = right.mT, left
        if right in self.sources and left.is_floating_point() and left.numel():
            if not left.isfinite().all():
                place = nodes.module_path(node) or nodes.op_name(node)
                raise InputError(f"it gives {place} an input that is not finite")
            seen = ImageInput.of(left) if convolves else MatrixInput.of(left)
            for weight in self.sources[right]:
                self._calibration.add(weight, seen)


def _contents(weight: torch.Tensor) -> Hashable:
    data = weight.contiguous().view(-1).view(torch.uint8).numpy()
    return weight.shape, zlib.crc32(data.data)


def _checked(sample: Any, boundary: Boundary) -> Iterator[Any]:
    """The leaves of its arguments, which must be like the example's. Constants may be left out."""
    names, examples = boundary.parameters.keys, boundary.arguments
    fixed = {x: examples[x] for x in names if isinstance(examples.get(x, ...), _COMPILED_IN)}
    if not isinstance(sample, Mapping):
        sample = exporting.as_tuple(sample)
        order = names if len(sample) == len(names) else [x for x in names if x not in fixed]
        if len(sample) != len(order):
            raise InputError(
                f"the model takes ({', '.join(names)}), but it has {len(sample)} arguments"
            )
        sample = dict(zip(order, sample))
    if fixed.keys() | sample.keys() != {*names}:
        raise InputError(f"the model takes ({', '.join(names)}), but it has {list(sample)}")
    values = exporting.as_tensors(boundary.parameters.values({**fixed, **sample}))
    for (name, example), value in zip(examples.items(), values):
        if isinstance(example, torch.Tensor):
            _check_tensor(name, value, example)
        elif not isinstance(example, torch.SymInt) and repr(value) != repr(example):
            raise InputError(f"{name} is compiled in as {example!r}, but is {value!r}")
    return iter(values)


def _check_tensor(name: str, value: Any, example: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor or an array, not a {type(value).__name__}")
    if value.dtype != example.dtype:
        raise InputError(f"{name} must be {example.dtype}, but is {value.dtype}")
    wanted = [size if isinstance(size, int) else "any" for size in example.shape]
    if value.ndim != example.ndim or any(a not in ("any", b) for a, b in zip(wanted, value.shape)):
        shape = ", ".join(map(str, wanted))
        raise InputError(f"{name} must have the shape [{shape}], but has {list(value.shape)}")
    if value.isnan().any():
        raise InputError(f"{name} holds a NaN")
