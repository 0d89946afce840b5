"""The cells of `nn.LSTM` and `nn.GRU`, which torch expects every accelerator to bring."""

import torch
from torch import Tensor

from npucc.capture.recurrent import gru_cell, lstm_cell


def install(library: torch.library.Library) -> None:
    # Above autograd, which then differentiates the pieces. Nothing reads the last result.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    return *lstm_cell(gates, cell), gates


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    new = gru_cell(gates := _biased(x, x_bias), _biased(h, h_bias), state)
    return new, gates


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
