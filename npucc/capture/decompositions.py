"""Which aten ops torch rewrites in terms of others before npucc sees them."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from npucc.capture.assertions import WITH_MESSAGES, refuse_lost_assertions
from npucc.capture.chosen_scales import narrow_chosen_scales
from npucc.capture.dropout import remove_idle_dropout
from npucc.capture.literals import without_literals
from npucc.capture.nodes import lowering_name
from npucc.capture.packed_int4 import PACKED_INT4
from npucc.capture.recurrent import AS_LOOPS
from npucc.capture.refusals import hidden_refusal
from npucc.capture.resizing import RESIZE_GRADIENTS, WITH_SIZES
from npucc.capture.rewrites import LEARNED_FILLS, REWRITES
from npucc.capture.tensor_lists import for_lists
from npucc.capture.transformers import FUSED_LAYERS
from npucc.passes.lowering import LOWERINGS
from npucc.runtime.errors import UnsupportedError
from npucc.torch_internals.decomposition_tables import (
    BEFORE_AUTOGRAD,
    Decompositions,
    composite_decompositions,
    core_decompositions,
    used_before_autograd,
)
from npucc.torch_internals.exported_programs import with_graph
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE, OpOverload
from npucc.torch_internals.symbols import statically_known_true

aten = torch.ops.aten

# Beyond torch's core set: ops whose decomposition fuses into the kernel that a lowering would give.
_ALSO_DECOMPOSED = [
    aten._addmm_activation,
    aten.addmv,
    aten.as_strided_copy,
    aten.dist,
    aten.elu,
    aten.narrow_copy,
    aten.permute_copy,
    aten.rrelu_with_noise_backward,
    aten.tril_indices,
    aten.triu_indices,
    aten.unbind_copy,
    aten.view_copy,
]

_NORMS = [
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
]

_COMPARISONS = [
    overload
    for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
    for overload in (op.Scalar, op.Tensor)
]

# These would still need eager, and the warning should name the op that the user wrote.
_KEPT_WHOLE = [aten.bernoulli]
_OF_BYTES = [aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default]


@functools.cache
def decompositions() -> Decompositions:
    """The table for tracing. An op that has a lowering at most gets operands of other dtypes."""
    rewrites = core_decompositions(_ALSO_DECOMPOSED) | REWRITES
    table: Decompositions = {
        op: functools.partial(_unless_refused, op, function)
        for op, function in rewrites.items()
        if lowering_name(op) not in LOWERINGS and op.overloadpacket not in _KEPT_WHOLE
    }
    table[aten.softshrink.default] = functools.partial(_softshrink, table[aten.softshrink.default])
    table[aten.native_group_norm_backward.default] = _without_channels
    table[aten.index_select.default] = _check_idle_index
    table[aten.embedding.default] = lambda x, index, *_: _check_idle_index(x, 0, index)
    table |= (
        PACKED_INT4 | for_lists() | FUSED_LAYERS | WITH_SIZES | RESIZE_GRADIENTS | LEARNED_FILLS
    )
    of_bytes = core_decompositions(_OF_BYTES)
    table |= {op: functools.partial(_unless_float, of_bytes[op]) for op in _OF_BYTES}
    table |= {op: functools.partial(_with_wide_statistics, op) for op in _NORMS}
    return table | {op: functools.partial(_in_default_dtype, op) for op in _COMPARISONS}


def _unless_refused(
    op: OpOverload, decompose: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if (refusal := hidden_refusal(op, args, kwargs)) and op in BEFORE_AUTOGRAD:
        raise UnsupportedError(f"{op}: {refusal}")
    return NotImplemented if refusal else decompose(*args, **kwargs)


def _unless_float(decompose: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager resizes bytes with weights in fixed point."""
    return NotImplemented if x.is_floating_point() else decompose(x, *args, **kwargs)


def _softshrink(decompose: Callable[..., Any], x: torch.Tensor, threshold: Any = 0.5) -> Any:
    """In 16 bits, eager before torch 2.14 rounds the threshold for the gradient alone."""
    rounded = decompose(x, threshold)
    if x.itemsize >= 4 or torch.__version__ >= "2.14":
        return rounded
    y = decompose(x.float(), threshold).to(x.dtype)
    return y.where(x.abs() > threshold, y.detach())


def _without_channels(grad: torch.Tensor, x: torch.Tensor, *arguments: Any) -> Any:
    """torch divides by the size of a group merely to find the shapes of these gradients."""
    if not statically_known_true(math.prod(x.shape[1:]) == 0):
        return NotImplemented
    *_, weight, _, channels, _, _, wanted = arguments
    like = x if weight is None else weight
    zeros = torch.zeros_like(x), like.new_zeros(channels), like.new_zeros(channels)
    return tuple(each if is_wanted else None for each, is_wanted in zip(zeros, wanted))


def _check_idle_index(x: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    """Eager checks an index even if the slices are empty, when no kernel of ours would read it."""
    if statically_known_true(x.numel() == 0) and not statically_known_true(index.numel() == 0):
        valid = (index >= 0) & (index < x.shape[dim])
        ASSERT_WITH_MESSAGE(valid.all(), "index out of range")
    return NotImplemented


def _in_default_dtype(op: OpOverload, x: torch.Tensor, y: Any) -> Any:
    """Integers are compared with a Python float in that dtype, which the result does not show."""
    if x.is_floating_point() or x.is_complex() or not isinstance(y, float | torch.SymFloat):
        return NotImplemented
    return op(x.to(torch.get_default_dtype()), y)


def _with_wide_statistics(op: OpOverload, x: torch.Tensor, *arguments: Any) -> Any:
    """With 16-bit input and float32 parameters eager keeps float32 statistics; tracing does not."""
    dtypes = {each.dtype for each in arguments if isinstance(each, torch.Tensor)}
    if x.itemsize >= 4 or torch.float32 not in dtypes:
        return NotImplemented
    y, *statistics = op(x.float(), *arguments)
    return y.to(x.dtype), *statistics


def functionalize(
    program: ExportedProgram, others: Decompositions | None = None
) -> ExportedProgram:
    """The same program without in-place ops, in terms of the ops that have lowerings."""
    module = without_literals(program.graph_module)
    graph = copy.deepcopy(module.graph)
    if remove_idle_dropout(graph) or module is not program.graph_module:
        program = with_graph(program, graph, module)
    with used_before_autograd(decompositions()):
        program = program.run_decompositions(
            composite_decompositions()
            | decompositions()
            | AS_LOOPS
            | WITH_MESSAGES
            | (others or {})
        )
    refuse_lost_assertions(module, program.graph_module)
    narrow_chosen_scales(program.graph)
    return program
