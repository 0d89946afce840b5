"""The cells of `nn.LSTM` and `nn.GRU`, which torch expects every accelerator to bring."""

import torch
from torch import Tensor


def install(library: torch.library.Library) -> None:
    # Above autograd, which then differentiates the pieces. Nothing reads the last result.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, dim=1)
    h_reset, h_update, h_new = _biased(h, h_bias).chunk(3, dim=1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_update + h_update).sigmoid() * (state - candidate), candidate


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
