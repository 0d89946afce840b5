"""From a model and example arguments to the functional graph that is compiled ahead of time."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from npucc.aot import misuse
from npucc.aot.aliases import without_aliases
from npucc.aot.distributions import DISTRIBUTIONS
from npucc.aot.generator import with_generator
from npucc.aot.inner_assignments import with_inner_assignments
from npucc.capture import functionalize, nodes
from npucc.capture.indices import IndexByItem
from npucc.capture.recurrent import KeepLoops
from npucc.tensors import Tensors
from npucc.torch_internals import exported_programs
from npucc.torch_internals.pytree import tree_map_only
from npucc.torch_internals.size_expressions import Symbols
from npucc.torch_internals.symbols import free_symbols, statically_known_true
from npucc.torch_internals.transformers import exportable_stacks

Model = Callable[..., Any] | ExportedProgram


class _FunctionAsModule(torch.nn.Module):
    """torch.export takes only modules. This one has the function's own signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        with contextlib.suppress(ValueError):  # built-in functions have none
            call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        exported_programs.keep_source_lines(inspect.unwrap(function))
        self.forward = call


def export(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Trace on copies: export takes a tensor that is passed twice for a single input."""
    with exported_programs.tracing_lock, misuse.explained(), torch.no_grad():
        module = model if isinstance(model, torch.nn.Module) else _FunctionAsModule(model)
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it goes by identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, tuple(args), dict(kwargs))
        args, kwargs = copied(as_tensors((tuple(args), dict(kwargs))))
        with KeepLoops(), IndexByItem(), exportable_stacks(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* self.*_flat_weights")  # torch's own, in an LSTM
            return with_inner_assignments(
                module,
                lambda: torch.export.export(
                    module, tuple(args), dict(kwargs), dynamic_shapes=dynamic_shapes
                ),
            )


def as_tuple(args: Any) -> tuple[Any, ...]:
    """A lone tensor is one argument, not a sequence of its rows."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def as_tensors(values: Any) -> Any:
    def as_tensor(array: np.ndarray) -> torch.Tensor:
        return Tensors().from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))

    return tree_map_only(np.ndarray, as_tensor, values)


def copied(values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def functional(exported: ExportedProgram) -> ExportedProgram:
    """Without in-place ops, and with inputs that have neither gaps nor repeated elements.

    A call's arguments are copied to the strides of the example where theirs differ, which would
    lose values if the example were a broadcast.
    """
    exported = without_aliases(exported)
    placeholders = exported.graph.find_nodes(op="placeholder")
    sparse = [
        position
        for position, (node, spec) in enumerate(
            zip(placeholders, exported.graph_signature.input_specs)
        )
        if spec.kind == InputKind.USER_INPUT
        and nodes.is_tensor(node)
        and not _follows_from_its_shape(nodes.value(node))
    ]
    shapes: Any = (tensor.shape for node in placeholders for tensor in nodes.tensors(node))
    if dynamic := [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]:
        Symbols(dynamic[0]).keep_only_symbols()
    exported = exported_programs.with_guards(exported, size_guards(exported))
    if sparse:
        exported = exported_programs.with_graph(exported, copy.deepcopy(exported.graph))
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node in (placeholders[position] for position in sparse):
            example = nodes.value(node)
            with example.fake_mode:
                node.meta["val"] = example.new_empty(example.shape)
    with (
        exported_programs.tracing_lock,
        misuse.explained(),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's use of itself
        return with_generator(functionalize(exported, DISTRIBUTIONS))


def size_guards(exported: ExportedProgram) -> list[str]:
    """Those about the example's layout do not matter, since arguments are copied to fit."""
    layout = (".stride()", ".storage_offset()", "._base")
    guards = exported_programs.guards_of(exported)
    return [each for each in guards if not any(word in each for word in layout)]


def _follows_from_its_shape(tensor: torch.Tensor) -> bool:
    """Whether its layout is dense, with no offset and no dynamic stride of its own."""
    return (
        nodes.memory_order(tensor) is not None
        and statically_known_true(tensor.storage_offset() == 0)
        and free_symbols(tensor.stride()) <= free_symbols(tensor.shape)
    )


def weight(exported: ExportedProgram, spec: InputSpec) -> torch.Tensor:
    """The parameter, buffer or constant that an input of the graph stands for."""
    name = str(spec.target)
    found = exported.state_dict[name] if name in exported.state_dict else exported.constants[name]
    assert isinstance(found, torch.Tensor)
    return found.detach()
