"""Which aten ops torch rewrites in terms of others before npucc sees them."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch._ops import OpOverload
from torch.export import ExportedProgram

from npucc.capture.dropout import remove_idle_dropout
from npucc.capture.nodes import lowering_name
from npucc.passes.lowering import LOWERINGS

aten = torch.ops.aten

# Beyond torch's core set: ops whose decomposition fuses into the kernel that a lowering would give.
_ALSO_DECOMPOSED = [
    aten._addmm_activation,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    aten.addmv,
    aten.dist,
    aten.elu,
    aten.grid_sampler_2d,
    aten.narrow_copy,
    aten.permute_copy,
    aten.tril_indices,
    aten.triu_indices,
    aten.unbind_copy,
    aten.upsample_bicubic2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.view_copy,
]

_NORMS = [
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
]

# These would still need eager, and the warning should name the op that the user wrote.
_KEPT_WHOLE = [aten.bernoulli, aten.isin, aten.mvlgamma, aten.special_log_ndtr]


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """The table for tracing. torch never decomposes an op that has a lowering of its own."""
    table = {**_core_aten_decompositions_post_autograd(), **get_decompositions(_ALSO_DECOMPOSED)}
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, OpOverload)
        and lowering_name(op) not in LOWERINGS
        and op.overloadpacket not in _KEPT_WHOLE
    } | {op: functools.partial(_with_wide_statistics, op) for op in _NORMS}


def _with_wide_statistics(op: OpOverload, x: torch.Tensor, *arguments: Any) -> Any:
    """With 16-bit input and float32 parameters eager keeps float32 statistics; tracing does not."""
    dtypes = {each.dtype for each in arguments if isinstance(each, torch.Tensor)}
    if x.itemsize >= 4 or torch.float32 not in dtypes:
        return NotImplemented
    y, *statistics = op(x.float(), *arguments)
    return y.to(x.dtype), *statistics


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """The same program without in-place ops, in terms of the ops that have lowerings."""
    table = {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}
    original = program.graph_module
    graph = copy.deepcopy(original.graph)
    if remove_idle_dropout(graph):
        program = copy.copy(program)
        program._graph_module = torch.fx.GraphModule(original, graph)
        program._graph_module.meta = original.meta
    return program.run_decompositions(table | decompositions())
