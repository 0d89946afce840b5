"""npucc's stand-in for Huawei's `torch_npu`, with its names and defaults."""

from torch import Tensor

from npucc import ops
from npucc.npu import module as npu

npu.make_importable_as(f"{__name__}.npu")


def npu_format_cast(x: Tensor, acl_format: int) -> Tensor:
    """A card's private memory formats change no value, so here they change nothing."""
    return x


def npu_normalize_batch(input: Tensor, seq_len: Tensor, normalize_type: int = 0) -> Tensor:
    return ops.normalize_batch(input, seq_len, normalize_type)


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return ops.rms_norm(input, gamma, epsilon)


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    return ops.add_rms_norm(x1, x2, gamma, epsilon)


def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, ...]:
    return ops.add_layer_norm(x1, x2, gamma, beta, epsilon, additional_output)


def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, ...]:
    return ops.group_norm_silu(input, weight, bias, group, eps)


def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False
) -> Tensor:
    return ops.scaled_masked_softmax(x, mask, scale, fixed_triu_mask)


def __getattr__(name: str) -> None:
    raise AttributeError(f"npucc's stand-in for torch_npu has no {name!r}")
