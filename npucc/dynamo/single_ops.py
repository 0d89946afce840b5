"""Run single aten ops as compiled kernels, without Dynamo."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from npucc.capture.nodes import lowering_name
from npucc.capture.support import report_fallback, tensor_obstacle
from npucc.dialects.targets import Target
from npucc.dynamo.tracing import PLAIN, Traced, compile_module
from npucc.runtime.errors import NpuccError, UnsupportedError
from npucc.tensors.overlap import writes_overlap
from npucc.torch_internals.aot_autograd import without_dynamo
from npucc.torch_internals.dispatcher import TorchDispatchMode, as_at_top_level
from npucc.torch_internals.operators import OpOverload, is_custom, parameters
from npucc.torch_internals.pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from npucc.torch_internals.tensor_kinds import is_dense

aten = torch.ops.aten

_COMPUTE_NOTHING = {
    aten._local_scalar_dense,
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten.set_,
}

_FUSED_OPTIMIZER = re.compile(r"aten::_fused_(adam|adagrad|sgd)")

_ARITHMETIC = {
    getattr(aten, name + suffix)
    for name in ("add", "sub", "mul", "div", "addcmul", "addcdiv")
    for suffix in ("", "_")
}


def run_op(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: Target,
    fallback: bool = True,
) -> Any:
    """Do what `op(*args, **kwargs)` does to CPU tensors, below autograd.

    The first call with each signature compiles. Complex operands are always an error.
    """
    if _computes_nothing(op):
        return op(*args, **kwargs)
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    signature = tuple(_describe(leaf, op.overloadpacket in _ARITHMETIC) for leaf in leaves)
    if any(isinstance(x, torch.Tensor) and not x.numel() for x in args):
        _reject_as_eager(op, args, kwargs)
    function = compiled_op(op, structure, signature, torch.get_default_dtype(), target, fallback)
    return function(leaves, args, kwargs)


def _computes_nothing(op: OpOverload) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or op.namespace in ("prim", "profiler") or op.overloadpacket in _COMPUTE_NOTHING


def _reject_as_eager(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise eager's error, if any. Tracing words its own differently, and accepts more empties."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    with contextlib.suppress(NotImplementedError):  # eager lacks some ops in 16 bits
        op(*args, **kwargs)


class OpByOp(TorchDispatchMode):
    """A context in which every op goes through `run_op`, unless it would fall back in a graph."""

    supports_higher_order_operators = True

    def __init__(self, target: Target, fallback: bool) -> None:
        super().__init__()
        self._target, self._fallback = target, fallback

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and isinstance(op, OpOverload):
            return NotImplemented  # the subclass goes first, and we see the ops on its parts
        if not (reason := self._obstacle(op, tree_leaves((args, kwargs)))):
            return run_op(op, args, kwargs, self._target, self._fallback)
        report_fallback(f"  {lowering_name(op)}: {reason}", self._fallback)
        return op(*args, **kwargs)

    def _obstacle(self, op: Any, operands: list[Any]) -> str | None:
        if isinstance(op, OpOverload) and _computes_nothing(op):
            return None
        if is_custom(op) or not isinstance(op, OpOverload):
            return "no lowering"
        for x in operands:
            if isinstance(x, torch.Tensor) and (problem := tensor_obstacle(x, self._target)):
                return problem
            if isinstance(x, torch.Tensor) and not (type(x) in PLAIN and is_dense(x)):
                return "a tensor is not a plain one"
        return None


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def example(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


@dataclass(frozen=True)
class _Constant:
    text: str  # tells 1 from 1.0 and True, and 0.0 from -0.0, and makes NaN equal to itself
    value: Any = field(compare=False)


class _Float:
    """A float that kernels read at run time, since an optimizer passes a new one on every step."""

    def example(self) -> torch.Tensor:
        return torch.empty((), dtype=torch.float64, device="cpu")


_FLOAT = _Float()
_Argument = _Layout | _Float | _Constant


def _describe(leaf: Any, takes_any_float: bool) -> _Argument:
    if isinstance(leaf, torch.Tensor):
        return _Layout(tuple(leaf.shape), leaf.stride(), leaf.dtype)
    if isinstance(leaf, torch.Generator):
        return _Constant("generator", None)  # only ops that run in eager take one
    return _FLOAT if takes_any_float and type(leaf) is float else _Constant(repr(leaf), leaf)


class _Call(torch.nn.Module):
    """One op as a function from flat tensors to flat results, with `out=` tensors as results."""

    def __init__(self, op: OpOverload, structure: TreeSpec, signature: Sequence[Any]) -> None:
        super().__init__()
        self._op, self._structure, self._signature = op, structure, signature
        self.outs = [argument.name for argument in parameters(op) if argument.is_out]

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [x.value if isinstance(x, _Constant) else next(given) for x in self._signature]
        leaves = [x.item() if kind is _FLOAT else x for x, kind in zip(leaves, self._signature)]
        args, kwargs = tree_unflatten(leaves, self._structure)
        kwargs |= {name: kwargs[name].new_empty(0) for name in self.outs}
        results, self.result_structure = tree_flatten(self._op(*args, **kwargs))
        return results


@functools.lru_cache(maxsize=4096)
def compiled_op(
    op: OpOverload,
    structure: TreeSpec,
    signature: tuple[_Argument, ...],
    default_dtype: torch.dtype,
    target: Target,
    fallback: bool,
) -> Callable[..., Any]:
    """The function that `run_op` calls for one signature. `default_dtype` only keys the cache."""
    variables = {n: x for n, x in enumerate(signature) if not isinstance(x, _Constant)}
    call = _Call(op, structure, signature)

    @functools.cache
    def trace(in_place: bool) -> Traced:
        with as_at_top_level():
            examples = [variable.example() for variable in variables.values()]
            with without_dynamo(_FLOAT in signature):
                return compile_module(call, examples, target, fallback, in_place=in_place)

    def compiled(leaves: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = [_as_tensor(leaves[position]) for position in variables]
        overlap = traced.written and writes_overlap(inputs, traced.written)
        results = (trace(in_place=False) if overlap else traced).function(*inputs)
        if call.outs:
            results = [_write(kwargs[name], result) for name, result in zip(call.outs, results)]
        return tree_unflatten(results, call.result_structure)

    with as_at_top_level():
        for example in (variable.example() for variable in variables.values()):
            if example.is_complex() and (problem := tensor_obstacle(example, target)):
                raise UnsupportedError(f"{lowering_name(op)}: {problem}")
        if _never_compiles(op):
            return _in_eager(op, fallback)
        try:
            traced = trace(in_place=True)
        except (Warning, NpuccError):
            raise
        except Exception:
            return _in_eager(op, fallback)
    return compiled


def _never_compiles(op: OpOverload) -> bool:
    """Random ops and fused optimizers. The latter would be traced anew for each learning rate."""
    takes_generator = any("Generator" in str(each.type) for each in parameters(op))
    return takes_generator or _FUSED_OPTIMIZER.match(op.name()) is not None


def _in_eager(op: OpOverload, fallback: bool) -> Callable[..., Any]:
    """Warns once the op has run, since tracing also fails for arguments that eager refuses."""
    report = functools.cache(
        lambda: report_fallback(f"  {lowering_name(op)}: no lowering", fallback)
    )

    def run(leaves: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not fallback:
            _reject_as_eager(op, args, kwargs)
            report()
        result = op(*args, **kwargs)
        report()
        return result

    return run


def _as_tensor(value: Any) -> torch.Tensor:
    is_float = isinstance(value, float)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu") if is_float else value


def _write(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
