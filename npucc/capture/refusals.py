"""The calls that eager refuses, though tracing on fake tensors lets them through."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from npucc.capture import nodes
from npucc.passes.lowering import LOWERINGS
from npucc.passes.lowering.keys import LONGEST_ROW
from npucc.torch_internals.dispatcher import as_at_top_level
from npucc.torch_internals.operators import OpOverload, writes_an_operand
from npucc.torch_internals.schemas import named_arguments
from npucc.torch_internals.size_expressions import Symbolic, Symbols, expression_of
from npucc.torch_internals.symbols import (
    guard_or_false,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

aten = torch.ops.aten

_ABOUT_TYPES = re.compile(
    r"type|not implemented for|overflow|bool|long|integer|floating", re.IGNORECASE
)
_LACKS_16_BITS = re.compile(r"not implemented for '(Half|BFloat16)'")
_ORDINARY = ({torch.float32}, {torch.float64})
_WANTS_INTEGERS = re.compile(r"bitwise|shift|index|gather|scatter|embedding|nll|unpool|mask|where")

# torch's decompositions of these promote operands of different dtypes, which their kernels refuse.
_OF_ONE_DTYPE = (
    aten.addmv,
    aten.dot,
    aten._trilinear,
    aten.linalg_cross,
    aten.mv,
    aten.vdot,
)


def hidden_refusal(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """An objection of eager's that decomposing the op would lose, so that it must be kept whole."""
    dtypes = {each.dtype for each in args if isinstance(each, torch.Tensor)}
    if op.overloadpacket in _OF_ONE_DTYPE and len(dtypes) > 1:
        return "its operands must have one dtype"
    is_tried = op.namespace == "aten" and not writes_an_operand(op) and "device" not in kwargs
    return dtype_refusal(op, args, kwargs) if is_tried else None


def dtype_refusal(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Eager's objection to the dtypes, or to a number that its dtype cannot hold.

    Only eager's kernels know these rules, so the op is tried on zeros, and on few where it can be.
    """
    if op.namespace == "quantized_decomposed":  # tracing has checked these, with the same code
        return None
    name = nodes.lowering_name(op)
    given = named_arguments(op, args, kwargs)
    found = (getattr(each, "dtype", each) for each in nodes.leaves([*given.values()]))
    dtypes = {each for each in found if isinstance(each, torch.dtype)}
    is_ordinary = dtypes in _ORDINARY and not _WANTS_INTEGERS.search(name)
    if is_ordinary or not dtypes or op.is_view or "backward" in name:
        return None
    family = LOWERINGS[name].family if name in LOWERINGS else None
    has_geometry = family in ("norms", "pooling") or op is aten.convolution.default
    if has_geometry and len(dtypes) == 1 and all(each.is_floating_point for each in dtypes):
        return None

    objection = _objection(op, given, whole=has_geometry)
    if objection and _LACKS_16_BITS.search(objection):  # npucc has every op of float32's in them
        objection = _objection(op, map_aggregate(given, _widened), whole=has_geometry)
    return objection and f"eager refuses its dtypes ({objection})"


def _objection(op: OpOverload, given: Any, whole: bool) -> str | None:
    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = [stand_in(size) if whole or _is_zero(size) else 2 for size in value.shape]
            return torch.zeros(shape, dtype=value.dtype, device="cpu")
        if isinstance(value, Symbolic):
            example = expression_of(value).xreplace(Symbols(value).examples)
            kind = int if isinstance(value, torch.SymInt) else float
            return kind(example if example.is_number else 1)
        return value

    with as_at_top_level(), warnings.catch_warnings(action="ignore"):
        arguments = {name: map_aggregate(value, stand_in) for name, value in given.items()}
        if "size" in given:
            arguments["size"] = [2] * len(given["size"])
        try:
            op(**arguments)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            message = str(error).partition("\n")[0]
            return message if _ABOUT_TYPES.search(message) else None
    return None


def _is_zero(size: Any) -> bool:
    """Eager skips some of its checks for an empty tensor."""
    return isinstance(size, int) and not size


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_widened(value.dtype))
    return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value


def size_refusal(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Eager's objection to the sizes. Where they are dynamic, the answer becomes a guard."""
    rule = _SIZE_RULES.get(op.overloadpacket)
    return rule(**named_arguments(op, args, kwargs)) if rule else None


def _extreme(self: torch.Tensor, dim: Any = None, **_: Any) -> str | None:
    dims = [dim] if isinstance(dim, int) else dim or range(self.dim())
    filled = not self.dim() or all(guard_or_false(self.shape[each] > 0) for each in dims)
    return None if filled else "it may look for the extreme of no elements"


def _vector_norm(ord: Any, **others: Any) -> str | None:
    return _extreme(**others) if isinstance(ord, int | float) and not 0 <= ord < torch.inf else None


def _adaptive_pool(self: torch.Tensor, output_size: Sequence[Any]) -> str | None:
    filled = all(guard_or_false(size > 0) for size in self.shape[-len(output_size) :])
    return None if filled else "it may pool an empty dimension"


def _scatter(self: torch.Tensor, dim: int, index: torch.Tensor, **_: Any) -> str | None:
    return _places(self, {dim: index}) if self.dim() else None


def _index_put(
    self: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, **_: Any
) -> str | None:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    for dim, mask in given.items():
        if mask.dtype in (torch.bool, torch.uint8):
            return _has_shape("mask", mask, self.shape[dim : dim + mask.dim()])
    others = [size for dim, size in enumerate(self.shape) if dim not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others[first:first] = torch.broadcast_shapes(*(each.shape for each in given.values()))
    return _broadcasts("values", values, [1] * values.dim() + others) or _places(self, given)


def _places(x: torch.Tensor, indices: Mapping[int, torch.Tensor]) -> str | None:
    """For an index that is out of range a kernel writes the first element, so one must exist."""
    exist = all(guard_or_false(x.shape[dim] > 0) for dim in indices)
    is_idle = exist or any(guard_or_false(index.numel() == 0) for index in indices.values())
    return None if is_idle else "it may write at an index of an empty dimension"


def _write_slices(
    self: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **_: Any
) -> str | None:
    expected = list(self.shape) or [1]
    expected[dim] = index.numel()
    return _has_shape("source", source, expected) or _scatter(self, dim, index)


def _index_select(index: torch.Tensor, **_: Any) -> str | None:
    return "its index must be a vector" if index.dim() > 1 else None


def _writes_view(view: Any) -> Callable[..., str | None]:
    def rule(self: torch.Tensor, src: torch.Tensor, **where: Any) -> str | None:
        if has_free_unbacked_symbols([self, *filter(_is_symbolic, where.values())]):
            return None  # the view would get a size of its own, which nothing ties to the source's
        return _has_shape("source", src, view(self, **where).shape)

    return rule


def _select_scatter(self: torch.Tensor, dim: int, **others: Any) -> str | None:
    if _is_zero(self.shape[dim]):
        return "it writes at an index of an empty dimension"
    return _writes_view(aten.select.int)(self, dim=dim, **others)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Symbolic)


def _attention(key: torch.Tensor, value: torch.Tensor, **_: Any) -> str | None:
    return _has_shape("value", value, [*key.shape[:-1], value.shape[-1]])


def _has_shape(name: str, tensor: torch.Tensor | None, shape: Sequence[Any]) -> str | None:
    fits = tensor is None or guard_or_false(sym_eq(list(tensor.shape) or [1], list(shape) or [1]))
    return None if fits else f"its {name} must have the shape {tuple(shape)}"


def _broadcasts(name: str, tensor: torch.Tensor, shape: Sequence[Any]) -> str | None:
    fits = tensor.dim() <= len(shape) and all(
        statically_known_true(size == full)
        or guard_or_false(size == 1)
        or guard_or_false(size == full)
        for size, full in zip(tensor.shape[::-1], shape[::-1])
    )
    return None if fits else f"its {name} of shape {tuple(tensor.shape)} cannot be broadcast"


def _channels(input: torch.Tensor, **others: Any) -> str | None:
    for name in ("weight", "bias", "running_mean", "running_var"):
        each = others.get(name)
        if each is not None and not guard_or_false(each.numel() == input.shape[1]):
            return f"its {name} must have one element for each of {input.shape[1]} channels"
    return None


def _convolution(
    input: torch.Tensor, weight: torch.Tensor, bias: Any, transposed: bool, groups: int, **_: Any
) -> str | None:
    features, channels = weight.shape[0], weight.shape[1] * groups
    if transposed:
        features, channels = channels, features
    if not guard_or_false(input.shape[1] == channels):
        return f"its input must have {channels} channels"
    return _has_shape("bias", bias, [features])


def _biased_product(self: torch.Tensor, **others: Any) -> str | None:
    left, right = (each for each in others.values() if isinstance(each, torch.Tensor))
    return _broadcasts("bias", self, [*left.shape[:-1], right.shape[-1]])


def _ranks(self: torch.Tensor, dim: int | None = None, **_: Any) -> str | None:
    """This limit alone is npucc's: a place in a row is 30 bits."""
    length = self.numel() if dim is None or not self.dim() else self.shape[dim]
    return None if guard_or_false(length < LONGEST_ROW) else "a row may have 2**30 elements or more"


def _selection(self: torch.Tensor, **others: Any) -> str | None:
    return "it does not take bools" if self.dtype is torch.bool else _ranks(self, **others)


def _median(self: torch.Tensor, dim: int | None = None, **_: Any) -> str | None:
    return (dim is not None and _extreme(self, dim)) or _ranks(self, dim)


def _search(sorted_sequence: torch.Tensor, side: str | None = None, **_: Any) -> str | None:
    is_side = side in (None, "left", "right")
    return _ranks(sorted_sequence, -1) if is_side else "its side must be 'left' or 'right'"


def _bucketize(boundaries: torch.Tensor, **_: Any) -> str | None:
    return _ranks(boundaries) if boundaries.dim() == 1 else "its boundaries must be a vector"


def _isin(test_elements: torch.Tensor | None = None, **_: Any) -> str | None:
    return None if test_elements is None else _ranks(test_elements)


def _grid_sample(input: torch.Tensor, grid: torch.Tensor, **_: Any) -> str | None:
    if not all(guard_or_false(size > 0) for size in input.shape[2:]):
        return "it may sample an empty dimension"
    return None if input.dtype == grid.dtype else "its operands must have one dtype"


_SIZE_RULES: dict[Any, Callable[..., str | None]] = {
    **dict.fromkeys((aten.sort, aten.cummax, aten.cummin), _ranks),
    **dict.fromkeys((aten.topk, aten.kthvalue), _selection),
    **dict.fromkeys((aten.median, aten.nanmedian, aten.mode), _median),
    aten.searchsorted: _search,
    aten.bucketize: _bucketize,
    aten.isin: _isin,
    **dict.fromkeys(
        (aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.max, aten.min), _extreme
    ),
    aten.linalg_vector_norm: _vector_norm,
    **dict.fromkeys(
        (aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_fill), _scatter
    ),
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _index_put),
    **dict.fromkeys((aten.index_add, aten.index_copy), _write_slices),
    aten._native_batch_norm_legit: _channels,
    aten._native_batch_norm_legit_functional: _channels,
    aten._native_batch_norm_legit_no_training: _channels,
    aten.native_group_norm: _channels,
    **dict.fromkeys((aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d), _adaptive_pool),
    **dict.fromkeys((aten.grid_sampler_2d, aten.grid_sampler_3d), _grid_sample),
    aten.index_select: _index_select,
    aten.slice_scatter: _writes_view(aten.slice.Tensor),
    aten.select_scatter: _select_scatter,
    aten.diagonal_scatter: _writes_view(aten.diagonal.default),
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten.convolution: _convolution,
    **dict.fromkeys((aten.addmm, aten.baddbmm), _biased_product),
}
