"""Run single aten ops as compiled kernels, without Dynamo."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from npucc.capture.nodes import lowering_name
from npucc.capture.support import report_fallback, tensor_obstacle
from npucc.capture.tracing import compile_module
from npucc.dialects.targets import Target
from npucc.runtime.errors import UnsupportedError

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

_ARITHMETIC = {
    getattr(aten, name + suffix)
    for name in ("add", "sub", "mul", "div", "addcmul", "addcdiv")
    for suffix in ("", "_")
}

_UNTRACEABLE = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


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
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    if is_view or op.namespace == "profiler" or op.overloadpacket in _COMPUTE_NOTHING:
        return op(*args, **kwargs)
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    signature = tuple(_describe(leaf, op.overloadpacket in _ARITHMETIC) for leaf in leaves)
    if any(isinstance(x, torch.Tensor) and not x.numel() for x in args):
        _reject_as_eager(op, args, kwargs)
    try:
        function = compiled_op(
            op, structure, signature, torch.get_default_dtype(), target, fallback
        )
    except UnsupportedError:
        raise
    except Exception:
        _reject_as_eager(op, args, kwargs)
        raise
    return function(leaves, args, kwargs)


def _reject_as_eager(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise eager's error, if any. Tracing words its own differently, and accepts more empties."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    with contextlib.suppress(NotImplementedError):  # eager lacks some ops in 16 bits
        op(*args, **kwargs)


class OpByOp(TorchDispatchMode):
    """A context in which every op goes through `run_op`."""

    def __init__(self, target: Target, fallback: bool) -> None:
        super().__init__()
        self._settings = target, fallback

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_op(op, args, kwargs or {}, *self._settings)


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
        self.outs = [argument.name for argument in op._schema.arguments if argument.is_out]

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

    def compiled(leaves: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        results = traced.function(*(_as_tensor(leaves[position]) for position in variables))
        if call.outs:
            results = [_write(kwargs[name], result) for name, result in zip(call.outs, results)]
        return tree_unflatten(results, call.result_structure)

    with _as_at_top_level():
        examples = [variable.example() for variable in variables.values()]
        for example in examples:
            if example.is_complex() and (problem := tensor_obstacle(example, target)):
                raise UnsupportedError(f"{lowering_name(op)}: {problem}")
        floats = ShapeEnv() if _FLOAT in signature else None
        mode = fake_tensor.FakeTensorMode(shape_env=floats, static_shapes=True)
        with tracing(TracingContext(mode)), contextlib.suppress(*_UNTRACEABLE):
            if not any("Generator" in str(each.type) for each in op._schema.arguments):
                traced = compile_module(call, examples, target, fallback)
                return compiled
    report_fallback(f"  {lowering_name(op)}: no lowering", fallback)
    return lambda leaves, args, kwargs: op(*args, **kwargs)


def _as_tensor(value: Any) -> torch.Tensor:
    is_float = isinstance(value, float)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu") if is_float else value


def _write(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


@contextlib.contextmanager
def _as_at_top_level() -> Iterator[None]:
    """Undo what the dispatcher switched off on its way down to us, since tracing needs it all."""
    keys: Any = torch._C.DispatchKey
    included = torch._C.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    excluded = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastPrivateUse1)
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch.no_grad(),
    ):
        yield
