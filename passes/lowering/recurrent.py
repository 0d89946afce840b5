"""One layer and direction of an LSTM, a GRU or a plain RNN, as a loop over its steps."""

from collections.abc import Sequence

from npucc.passes.lowering.activations import sigmoid
from npucc.passes.lowering.array import Array, apply, as_array
from npucc.passes.lowering.contractions import matmul
from npucc.passes.lowering.control import Body, scan
from npucc.passes.lowering.registry import Out, lowering


@lowering("npucc::recurrence")
def recurrence(
    out: Out,
    cell: str,
    inputs: Array,
    starts: Sequence[Array],
    weight: Array,
    bias: Array | None,
    projection: Array | None,
    backwards: bool,
) -> list[Array]:
    def step(*arrays: Array) -> list[Array]:
        h, *others, x = arrays
        fed_back = matmul(h, weight.permute([1, 0]))
        new, *others = _CELLS[cell](x, fed_back if bias is None else fed_back + bias, h, *others)
        new = new.cast(h.dtype).stored()
        if projection is not None:
            new = matmul(new, projection.permute([1, 0])).cast(h.dtype).stored()
        return [new, *others, new]

    stack = as_array(0, out.dtype).broadcast(out.shapes[-1])
    return scan(step, starts, [inputs], [stack], backwards)


def _gates(x: Array, count: int) -> list[Array]:
    width = x.shape[1] // count
    return [x.along(1, width, (width * gate).__add__) for gate in range(count)]


def _lstm(x: Array, fed_back: Array, h: Array, memory: Array) -> list[Array]:
    admit, forget, candidate, emit = _gates(x + fed_back, 4)
    memory = sigmoid(forget) * memory + sigmoid(admit) * apply("tanh", candidate)
    memory = memory.cast(h.dtype).stored()
    return [sigmoid(emit) * apply("tanh", memory), memory]


def _gru(x: Array, fed_back: Array, h: Array) -> list[Array]:
    reset, update, _ = map(sigmoid, _gates(x + fed_back, 3))
    candidate = apply("tanh", _gates(x, 3)[2] + reset * _gates(fed_back, 3)[2])
    return [candidate + update * (h - candidate)]


_CELLS: dict[str, Body] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, fed_back, h: [apply("tanh", x + fed_back)],
    "rnn_relu": lambda x, fed_back, h: [(x + fed_back).maximum(0)],
}
