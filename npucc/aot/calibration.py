"""Runs a model on sample arguments, to see what each product with a weight reads."""

import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from npucc.aot import exporting
from npucc.aot.boundary import Boundary
from npucc.aot.channels import Image, Rows
from npucc.capture import nodes
from npucc.runtime.errors import InputError, NpuccError, OptionError

Samples = Iterable[Any]
"""For each call, its arguments in order or by name."""

_ATEN = torch.ops.aten
_OPERANDS: dict[Any, int] = {
    **dict.fromkeys([_ATEN.convolution.default, _ATEN.mm.default, _ATEN.bmm.default], 0),
    **dict.fromkeys([_ATEN.addmm.default, _ATEN.baddbmm.default], 1),
}
"""Where each product's two operands start among its arguments."""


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
        self._channels: dict[Hashable, Image | Rows] = {}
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
                with torch.no_grad():
                    results = _Observer(module, self, weights).run(*inputs)
            except Exception as error:
                cause = str(error).partition("\n\nWhile executing")[0]
                if not isinstance(error, NpuccError):
                    cause = f"the model fails on it with {type(error).__name__}: {cause}"
                raise InputError(f"calibration sample {number} does not fit: {cause}") from error
            for spec, result in zip(specs.output_specs, results):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    held[spec.target] = result
        if not number:
            raise OptionError("calibration has no samples")

    def add(self, weight: torch.Tensor, seen: Image | Rows) -> None:
        if weight not in self._keys:
            self._keys[weight] = _contents(weight)
        before = self._channels.get(key := self._keys[weight])
        self._channels[key] = seen if before is None else before.joined(seen)


class _Observer(Interpreter):
    """Follows weights through the ops, branches and loops between them and a product."""

    def __init__(
        self, module: GraphModule, calibration: Calibration, weights: Iterable[torch.Tensor]
    ) -> None:
        super().__init__(module)
        self._calibration = calibration
        self._sources = {weight: [weight] for weight in weights}

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, GraphModule):
            inner = _Observer(value, self._calibration, ())
            inner._sources = self._sources
            return lambda *operands: inner.run(*operands)
        operands = nodes.leaves([self.env[each] for each in node.all_input_nodes])
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        if tensors and all(each in self._sources for each in tensors):
            sources = [source for each in tensors for source in self._sources[each]]
            for result in nodes.leaves(value):
                if isinstance(result, torch.Tensor):
                    self._sources.setdefault(result, list(dict.fromkeys(sources)))
        elif node.target in _OPERANDS:
            first = _OPERANDS[node.target]
            self._record(node, *self.fetch_args_kwargs_from_env(node)[0][first : first + 2])
        return value

    def _record(self, node: Node, left: torch.Tensor, right: torch.Tensor) -> None:
        convolves = node.target is _ATEN.convolution.default
        if left in self._sources and not convolves:
            left, right = right.mT, left
        if right in self._sources and left.is_floating_point() and left.numel():
            if not left.isfinite().all():
                place = nodes.module_path(node) or nodes.op_name(node)
                raise InputError(f"it gives {place} an input that is not finite")
            seen = Image.of(left) if convolves else Rows.of(left)
            for weight in self._sources[right]:
                self._calibration.add(weight, seen)


def _contents(weight: torch.Tensor) -> Hashable:
    data = weight.contiguous().view(-1).view(torch.uint8).numpy()
    return weight.shape, zlib.crc32(data.data)


def _checked(sample: Any, boundary: Boundary) -> Iterator[Any]:
    """The leaves of its arguments, which must be like the example's."""
    parameters = boundary.parameters
    if not isinstance(sample, Mapping):
        sample = exporting.as_tuple(sample)
        if len(sample) != len(parameters.keys):
            names = ", ".join(parameters.keys)
            raise InputError(f"the model takes ({names}), but it has {len(sample)} arguments")
        sample = dict(zip(parameters.keys, sample))
    values = exporting.as_tensors(parameters.values(dict(sample), "the sample"))
    for (name, example), value in zip(boundary.arguments.items(), values):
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
