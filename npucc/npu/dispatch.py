"""Routes every op on npu tensors to a compiled kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

import npucc.ops  # noqa: F401 (defines the fused ops)
from npucc.dynamo.single_ops import run_op
from npucc.npu import generators, module
from npucc.npu.kernels import Kernels
from npucc.npu.memory import CPU, HostCall, is_npu
from npucc.torch_internals.device_dispatch import (
    base_name,
    has_kernel,
    kernel,
    ops_in,
    takes_numbers_as_tensors,
)
from npucc.torch_internals.operators import OpOverload, is_random, parameters
from npucc.torch_internals.pytree import tree_leaves

aten = torch.ops.aten

_FUSED = Kernels("npucc")

# Their CPU kernels touch only metadata, and keep the storage and the device.
_METADATA_OPS = {
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
}

# torch would split these into several ops, or hand them to a vendor's library.
_KEPT_WHOLE = """
    _batch_norm_no_update _native_batch_norm_legit_no_training _safe_softmax arange conj_physical_
    constant_pad_nd convolution convolution_backward cummax cummin embedding full logsumexp
    masked_fill ones repeat select_backward slice_backward stack zeros
""".split()  # noqa: SIM905

# As on a card, only these take CPU tensors of rank above 0 beside npu ones.
_TAKE_CPU_INDICES = {aten.index, aten._index_put_impl_}


def install(library: torch.library.Library, every_op: torch.library.Library) -> None:
    every_op.fallback(_run, "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # whose fallback would copy, and so recurse for ever
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    library.impl("native_dropout", generators.dropout, "PrivateUse1")
    library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    library.impl("_efficientzerotensor", aten.zeros.default, "PrivateUse1")
    # This keeps nn.TransformerEncoder from packing its batch into a nested tensor.
    library.impl("_nested_tensor_from_mask_left_aligned", lambda x, mask: False, "PrivateUse1")
    for op in _METADATA_OPS:
        library.impl(op, kernel(op, "CPU"), "PrivateUse1")
    for op in filter(_is_claimed, ops_in("aten")):
        library.impl(op, functools.partial(_run, op), "PrivateUse1")
    for op in ops_in("npucc"):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _FUSED.impl(op, functools.partial(_run_fused, op), key)


def _is_claimed(op: OpOverload) -> bool:
    """Whether to register for the op by name, since the fallback would see only its pieces."""
    wanted = has_kernel(op, "CPU") or base_name(op) in _KEPT_WHOLE
    is_taken = has_kernel(op, "CompositeImplicitAutograd") or has_kernel(op, "PrivateUse1")
    return wanted and not is_taken


def _run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if op.overloadpacket not in _TAKE_CPU_INDICES:
        _require_one_device(op, tree_leaves((args, kwargs)))
    if is_random(op):
        op, args, kwargs = generators.seeded(op, args, kwargs)
    if not takes_numbers_as_tensors(op):
        args = _with_tensors(op, args)
    call = HostCall()
    return call.to_device(call.run(run_op, op, args, kwargs, module.target()))


def _run_fused(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """One kernel, unless autograd or a tracer needs to see the ops that it is made of."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_traced = any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors)
    if is_traced or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return op.decompose(*args, **kwargs)
    return _run(op, *args, **kwargs)


def _require_one_device(op: OpOverload, arguments: list[Any]) -> None:
    for tensor in arguments:
        if (
            isinstance(tensor, Tensor)
            and not is_npu(tensor)
            and (tensor.dim() or not tensor.is_cpu)
        ):
            raise RuntimeError(
                "Expected all tensors to be on the same device, "
                f"but {op} found at least two devices, npu:0 and {tensor.device}"
            )


def _with_tensors(op: OpOverload, args: tuple) -> tuple:
    """torch wraps the 5 of `x % 5` in a tensor, but unwraps it again on the way to Python."""

    def wrapped(number: complex) -> Tensor:
        beside = next((x for x in args if isinstance(x, Tensor)), number)
        return torch.scalar_tensor(number, dtype=torch.result_type(beside, number), device=CPU)

    return tuple(
        wrapped(x) if isinstance(x, int | float | complex) and str(formal.type) == "Tensor" else x
        for x, formal in zip(args, parameters(op))
    )


def _copy_from(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    """A cast on the device is a kernel. Anything else only moves bytes, in any dtype."""
    is_cast = source.device == destination.device and source.dtype != destination.dtype
    if is_cast and not (source.is_neg() or destination.is_neg()):
        return _run(aten.copy_.default, destination, source)
    HostCall().run(Tensor.copy_, destination, source)
    return destination
