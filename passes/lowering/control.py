"""Branches and loops. A region of a higher-order op is a function from arrays to arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from npucc.dialects.control import ControlOp, Scope, StageOrControl
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.lowering.array import Array, as_array, recorded, recording
from npucc.passes.lowering.indexing import put_slices, take
from npucc.passes.lowering.registry import Out, lowering

Body = Callable[..., Sequence[Array]]


@lowering("higher_order::cond")
def cond(out: Out, operands: Sequence[Array], if_true: Body, if_false: Body) -> list[Array]:
    (predicate,) = operands
    test = _own(predicate.reshape(()).cast(DType.BOOL))
    first, second = _scope(if_true), _scope(if_false)
    return _record(ControlOp((test,), first, second, tuple(map(replace, first.results))))


@lowering("higher_order::while_loop")
def while_loop(out: Out, starts: Sequence[Array], goes_on: Body, body: Body) -> list[Array]:
    return repeat(starts, goes_on, body)


@lowering("higher_order::scan", "higher_order::map_impl")
def scan_rows(out: Out, starts: Sequence[Array], xs: Sequence[Array], body: Body) -> list[Array]:
    stacks = zip(out.shapes[len(starts) :], out.dtypes[len(starts) :])
    return scan(body, starts, xs, [as_array(0, dtype).broadcast(shape) for shape, dtype in stacks])


def repeat(starts: Sequence[Array], goes_on: Body, body: Body) -> list[Array]:
    """Replace the arrays by `body` of them for as long as `goes_on` of them holds."""
    operands = tuple(map(_own, starts))
    carried, results = (tuple(map(replace, operands)) for _ in range(2))
    arrays = list(map(Array.reading, carried))
    first = _scope(lambda: [x.reshape(()).cast(DType.BOOL) for x in goes_on(*arrays)])
    second = _scope(lambda: [x.cast(t.dtype) for x, t in zip(body(*arrays), carried)], carried)
    return _record(ControlOp(operands, first, second, results, carried))


def scan(
    body: Body,
    starts: Sequence[Array],
    xs: Sequence[Array],
    stacks: Sequence[Array],
    backwards: bool = False,
) -> list[Array]:
    """`body` takes the states and a row of each of `xs`. It gives new states and a row of each
    stack. The results are the last states, and the stacks."""
    count, states = len(starts), slice(len(starts))
    length: Index = xs[0].shape[0]
    xs = [x.stored() for x in xs]  # once, and not in each trip

    def trip(done: Array, *carried: Array) -> list[Array]:
        row = (as_array(length - 1) - done).stored() if backwards else done
        results = body(*carried[states], *(take(x, 0, row) for x in xs))
        rows = zip(carried[count:], results[count:], strict=True)
        return [done + 1, *results[states], *(put_slices(stack, 0, row, y) for stack, y in rows)]

    zero = as_array(0, as_array(length).dtype)
    return repeat([zero, *starts, *stacks], lambda done, *_: [done < length], trip)[1:]


def _own(x: Array) -> Tensor:
    """A dense copy, which later passes make one with what it copies."""
    tensor = Tensor(x.shape, x.dtype)
    tensor = replace(tensor, strides=tensor.layout)
    sources = (step for step in reversed(recorded()) if isinstance(step, Stage))
    origins = next((step.origins for step in sources if step.result is x.tensor), ())
    recorded().append(Stage(Kind.MAP, tensor, (x.unrounded,), origins=origins))
    return tensor


def _scope(body: Body, carried: Sequence[Tensor] = ()) -> Scope[Stage]:
    steps: list[StageOrControl] = []
    with recording(steps):
        arrays = body()
        kept = {n: old for n, old in enumerate(carried) if arrays[n].tensor is old}
        results = [kept.get(n) or _own(x) for n, x in enumerate(arrays)]
    return Scope(tuple(steps), tuple(results))


def _record(op: ControlOp[Stage]) -> list[Array]:
    recorded().append(op)
    return list(map(Array.reading, op.results))
