"""Padding that reflects or repeats the edges, and its gradients."""

from collections.abc import Iterator, Sequence

from npucc.dialects import scalar
from npucc.dialects.index import Index, axes_of, within
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import Array, Int, loops, reduce, replaced
from npucc.passes.lowering.registry import Out, lowering

_RANKS = (1, 2, 3)


def _padded_dims(x: Array, padding: Sequence[Int]) -> Iterator[tuple[int, Int]]:
    """Each, and what comes before its first element."""
    pairs = zip(range(x.rank - 1, -1, -1), padding[::2], padding[1::2])
    return ((dim, before) for dim, before, after in pairs if (before, after) != (0, 0))


def _pad(reflects: bool, out: Out, x: Array, padding: Sequence[Int]) -> Array:
    for dim, before in _padded_dims(x, padding):
        at = axes_of(shape := replaced(x.shape, dim, out.shape[dim]))
        inner, last = at[dim] - before, x.shape[dim] - 1
        early, middle, late = (
            x[replaced(at, dim, index)]
            for index in (-inner * reflects, inner, last + (last - inner) * reflects)
        )
        value = scalar.either(inner, scalar.either(last - inner, middle, late), early)
        x = Array(shape, x.dtype, value)
    return x


lowering(*(f"reflection_pad{rank}d" for rank in _RANKS))(lambda *args: _pad(True, *args))
lowering(*(f"replication_pad{rank}d" for rank in _RANKS))(lambda *args: _pad(False, *args))


def _share(grad: Array, dim: int, extent: Index, source: Index, *guards: Index) -> Array:
    """The gradient at `source`, if there is one and the guards hold."""
    shape = replaced(grad.shape, dim, extent)
    value = grad[replaced(axes_of(shape), dim, source)]
    return Array.of(shape, scalar.guarded([*guards, *within(source, grad.shape[dim])], value, 0))


@lowering(*(f"reflection_pad{rank}d_backward" for rank in _RANKS))
def reflection_pad_backward(out: Out, grad: Array, x: Array, padding: Sequence[Int]) -> Array:
    for dim, before in _padded_dims(x, padding):
        own, extent = x.axes[dim], x.shape[dim]
        early = _share(grad, dim, extent, before - own, own - 1)
        late = _share(grad, dim, extent, before + 2 * (extent - 1) - own, extent - 2 - own)
        grad = (_share(grad, dim, extent, before + own) + early + late).stored()
    return grad


@lowering(*(f"replication_pad{rank}d_backward" for rank in _RANKS))
def replication_pad_backward(out: Out, grad: Array, x: Array, padding: Sequence[Int]) -> Array:
    for dim, before in _padded_dims(x, padding):
        own, extent, length = x.axes[dim], x.shape[dim], grad.shape[dim]
        total = _share(grad, dim, extent, before + own)
        at, (step,) = loops(edge := replaced(grad.shape, dim, Index.of(1)), [length])
        term = grad[replaced(at, dim, step)]
        for outside, end in ((before - 1 - step, 0), (step - before - extent, extent - 1)):
            beyond = reduce(Combiner.SUM, edge, [length], term, [outside])
            total += _share(beyond, dim, extent, own - end)
        grad = total.stored()
    return grad
