"""Keeps LSTMs, GRUs and RNNs from being unrolled: each layer and direction is one op, a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npucc.torch_internals.dispatcher import is_autocast_on

aten = torch.ops.aten

_CELLS = "lstm", "gru", "rnn_tanh", "rnn_relu"


@torch.library.custom_op("npucc::recurrence", mutates_args=())
def recurrence(
    cell: str,
    inputs: Tensor,
    starts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """The last states, and then each step's output. `inputs` have been through their weights."""
    states, rows = list(starts), []
    for x in inputs.flip(0) if backwards else inputs:
        states = _step(cell, x, states, weight, bias, projection)
        rows.append(states[0])
    return [*states, torch.stack(rows[::-1] if backwards else rows)]


@recurrence.register_fake
def _(cell: str, inputs: Tensor, starts: Sequence[Tensor], *others: Any) -> list[Tensor]:
    torch.sym_constrain_range(inputs.shape[0], min=1)
    states = _step(cell, inputs.new_empty(inputs.shape[1:]), starts, *others[:-1])
    shapes = [*(each.shape for each in states), (inputs.shape[0], *states[0].shape)]
    return [inputs.new_empty(shape) for shape in shapes]


def _step(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
) -> list[Tensor]:
    fed_back = torch.nn.functional.linear(states[0], weight, bias)
    if cell == "lstm":
        h, memory = lstm_cell(x + fed_back, states[1])
        return [h if projection is None else h @ projection.T, memory]
    if cell == "gru":
        return [gru_cell(x, fed_back, states[0])]
    return [(torch.tanh if cell == "rnn_tanh" else torch.relu)(x + fed_back)]


def lstm_cell(gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def gru_cell(x: Tensor, fed_back: Tensor, state: Tensor) -> Tensor:
    x_reset, x_update, x_new = x.chunk(3, dim=1)
    h_reset, h_update, h_new = fed_back.chunk(3, dim=1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_update + h_update).sigmoid() * (state - candidate)


def _layers(
    cell: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """As `torch.lstm` and its kin."""
    starts, directions = [hx] if isinstance(hx, Tensor) else hx, 1 + bidirectional
    count = len(params) // (num_layers * directions)
    x, ends = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        x, outputs = torch.dropout(x, dropout, train) if layer and train and dropout else x, []
        for direction in range(directions):
            number = layer * directions + direction
            first, weight, *rest = params[number * count : (number + 1) * count]
            first_bias, bias = rest[:2] if has_biases else (None, None)
            projection = rest[-1] if len(rest) % 2 else None
            inputs = torch.nn.functional.linear(x, first, first_bias)
            states = [each[number] for each in starts]
            *states, output = recurrence(
                cell, inputs, states, weight, bias, projection, bool(direction)
            )
            ends.append(states)
            outputs.append(output)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends))


AS_LOOPS: dict[Any, Callable[..., Any]] = {
    getattr(aten, cell).input: functools.partial(_layers, cell) for cell in _CELLS
}
"""Decompositions, for a program that was exported without `KeepLoops`."""

_FUNCTIONS = {getattr(torch, cell): cell for cell in _CELLS}


class KeepLoops(TorchFunctionMode):
    """Export finds these ops' shapes by running every step, and so fixes how many there are."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _FUNCTIONS and not kwargs and not is_autocast_on():
            is_packed = isinstance(args[3], list | tuple)
            if not is_packed:
                return _layers(_FUNCTIONS[function], *args)
        return function(*args, **kwargs or {})
