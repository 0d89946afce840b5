"""The stacks of `torch.nn`'s transformer layers choose their path by the values in their masks.

No tracer can follow that, so while one works for npucc, these functions take their place.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer

from npucc.torch_internals import relying_on

Function = Callable[..., Any]


with relying_on("transformer layers"):
    from torch._dynamo.symbolic_convert import InstructionTranslator

    _DETECT, _encode = transformer._detect_is_causal_mask, nn.TransformerEncoder.forward

# The same code, as a function that Dynamo has no substitute for.
_detect = types.FunctionType(_DETECT.__code__, vars(transformer), None, _DETECT.__defaults__)


def _is_said_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Any other mask is simply applied."""
    return is_causal is True


def _encode_unnested(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """In a nested tensor, eager drops padding that lies at the ends, and later puts zeros there."""
    if mask is not None or src_key_padding_mask is None or not _may_nest(self, src):
        return _encode(self, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    for layer in self.layers:
        src = layer(src, src_key_padding_mask=padding)
    is_at_ends = (padding[:, 1:] >= padding[:, :-1]).all()
    src = src.masked_fill((padding & is_at_ends)[..., None], 0)
    return src if self.norm is None else self.norm(src)


def _may_nest(stack: nn.TransformerEncoder, src: Tensor) -> bool:
    first = stack.layers[0]
    is_on = getattr(stack, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    return is_on and src.dim() == 3 and not (first.training or torch.is_autocast_enabled())


def _chosen(is_ours: Callable[[], bool], ours: Function, torchs: Function) -> Function:
    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_ours() else torchs)(*args, **kwargs)

    return either


@contextlib.contextmanager
def exportable_stacks() -> Iterator[None]:
    either = functools.partial(_chosen, torch.compiler.is_exporting)
    with (
        mock.patch.object(transformer, "_detect_is_causal_mask", either(_is_said_causal, _detect)),
        mock.patch.object(nn.TransformerEncoder, "forward", either(_encode_unnested, _encode)),
    ):
        yield


def trace_stacks_for(backend: Function) -> None:
    """Spare it a graph break at the mask. For any other backend, Dynamo traces torch's code."""

    @torch.compiler.assume_constant_result
    def is_for_backend() -> bool:
        compiler: Any = InstructionTranslator.current_tx().output.compiler_fn
        return getattr(inspect.unwrap(compiler), "compiler_fn", None) is backend

    substitute = torch.compiler.substitute_in_graph(_DETECT, skip_signature_check=True)
    substitute(_chosen(is_for_backend, _is_said_causal, _detect))
