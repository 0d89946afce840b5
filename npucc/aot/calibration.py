"""Runs a model on sample arguments, to find the range of what each convolution reads."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from npucc.aot import exporting
from npucc.aot.boundary import Boundary
from npucc.capture import nodes
from npucc.runtime.errors import InputError, NpuccError, OptionError

Samples = Iterable[Any]
"""For each call, its arguments in order or by name."""

_CONVOLUTION = torch.ops.aten.convolution.default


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
    """The greatest magnitude in each input channel of each convolution.

    They go by the contents of its weights, so methods that share those still do once quantized.
    """

    def __init__(self) -> None:
        self._ranges: dict[Hashable, torch.Tensor] = {}
        self._shapes: set[torch.Size] = set()

    def ranges_for(self, weight: torch.Tensor) -> torch.Tensor | None:
        """None if the samples gave it nothing but zeros, or never reached it."""
        found = self._ranges.get(_contents(weight)) if weight.shape in self._shapes else None
        return found if found is not None and found.any() else None

    def observe(self, exported: ExportedProgram, boundary: Boundary, samples: Samples) -> None:
        """The samples are one sequence of calls: each finds the buffers as the last left them."""
        specs, module = exported.graph_signature, exported.graph_module
        held = {
            spec.target: exporting.weight(exported, spec)
            for spec in specs.input_specs
            if spec.kind != InputKind.USER_INPUT
        }
        weights = [held[spec.target] for spec in boundary.weights]
        graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
        convolves = any(node.target is _CONVOLUTION for graph in graphs for node in graph.nodes)
        number = 0
        for number, sample in enumerate(samples, start=1):
            try:
                given = _checked(sample, boundary)
                if convolves:
                    inputs = [
                        held[x.target] if x.target in held else next(given)
                        for x in specs.input_specs
                    ]
                    with torch.no_grad():
                        results = _Observer(module, self, weights).run(*inputs)
                    for spec, result in zip(specs.output_specs, results):
                        if spec.kind == OutputKind.BUFFER_MUTATION:
                            held[spec.target] = result
            except Exception as error:
                cause = str(error).partition("\n\nWhile executing")[0]
                if not isinstance(error, NpuccError):
                    cause = f"the model fails on it with {type(error).__name__}: {cause}"
                raise InputError(f"calibration sample {number} does not fit: {cause}") from error
        if not number:
            raise OptionError("calibration has no samples")

    def widen(self, weight: torch.Tensor, ranges: torch.Tensor) -> None:
        self._shapes.add(weight.shape)
        before = self._ranges.setdefault(key := _contents(weight), ranges)
        if before.shape == ranges.shape:
            self._ranges[key] = before.maximum(ranges)


class _Observer(Interpreter):
    """Follows weights through the ops, branches and loops between them and a convolution."""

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
        elif node.target is _CONVOLUTION:
            (image, filters, *_), _ = self.fetch_args_kwargs_from_env(node)
            self._record(node, image, self._sources.get(filters, []))
        return value

    def _record(self, node: Node, image: torch.Tensor, weights: Sequence[torch.Tensor]) -> None:
        if image.is_floating_point() and image.numel():
            ranges = image.abs().amax([0, *range(2, image.ndim)]).float()
            if not ranges.isfinite().all():
                place = nodes.module_path(node) or "a convolution"
                raise InputError(f"it gives {place} an input that is not finite")
            for weight in weights:
                self._calibration.widen(weight, ranges)


def _contents(weight: torch.Tensor) -> Hashable:
    data = weight.contiguous().view(-1).view(torch.uint8).numpy()
    return weight.shape, hashlib.sha1(data.data, usedforsecurity=False).digest()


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
