"""Merges a nest's axes, so that its vectors run on from one row into the next."""

from __future__ import annotations

import itertools
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index, axis, conditions, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.passes.cpu.memory import is_mapped
from npucc.passes.cpu.nests import Nest
from npucc.passes.schedule.merge_axes import Pair, evenly_spaced

_WASTEFUL = 1.25  # lanes for each element of a row, from which finding each lane's column pays


def flattened(nest: Nest, lanes: int) -> Nest:
    ordered = nest.ops[0].kind is Kind.SCATTER
    serial = itertools.pairwise(nest.serial) if ordered else itertools.permutations(nest.serial, 2)
    for pair in (*itertools.permutations(nest.parallel, 2), *serial):
        if (merged := _merged(nest, pair, lanes)) is not None:
            return flattened(merged, lanes)
    return nest


def _merged(nest: Nest, pair: Pair, lanes: int) -> Nest | None:
    """The nest with one axis for the pair, if every address walks them as one."""
    (rows, columns), width = pair, nest.extents[pair[1]]
    nodes = [node for op in nest.ops for node in op.nodes]
    values = [node.detail for node in nodes if node.op == "index"]
    reads = [node.detail for node in nodes if node.op == "read"]
    addresses = [access.address for access in (*reads, *(op.write for op in nest.ops))]
    if not all(evenly_spaced(index, pair, width) for index in (*addresses, *values)):
        return None
    tests = [i for node in nodes if node.op in ("holds", "check") for i in node.indices]
    tests += [guard for access in reads for guard in access.guards]
    flat = axis(columns, nest.extents[rows] * width)
    straight = {rows: ZERO, columns: flat}

    def on_flat(condition: Index) -> Index | None:
        """A bound on the rows is one on the points."""
        if evenly_spaced(condition, pair, width):
            return condition.substitute(straight)
        if columns in condition.axes or (step := condition.stride(rows)) not in (1, -1):
            return None
        rest = condition.substitute({rows: ZERO}) * width
        return rest + flat if step == 1 else rest + width - 1 - flat

    if None in (where := list(map(on_flat, nest.where))):
        return None
    new = {test: found for test in tests if (found := on_flat(test)) is not None}
    if wrapping := [test for test in tests if test not in new]:
        if not _wastes_lanes(nest, columns, lanes) or any(rows in test.axes for test in wrapping):
            return None
        new |= {test: test.substitute({columns: flat % width}) for test in wrapping}

    def moved(node: Scalar) -> Scalar:
        if node.op == "holds":
            return scalar.holds(new[node.detail])
        if node.op == "index":
            return scalar.index_value(node.detail.substitute(straight), node.dtype)
        if node.op == "check":
            return Scalar(node.op, node.dtype, node.args, node.detail.map_indices(new.__getitem__))
        if node.op != "read":
            return node
        access = replace(node.detail, guards=()).map_indices(lambda i: i.substitute(straight))
        guards = conditions(map(new.__getitem__, node.detail.guards))
        if any(guard in wrapping for guard in node.detail.guards):  # it need only be harmless
            tensor, address = access.tensor, access.address
            guards = () if is_mapped(tensor, address) else within(address, tensor.span)
        return scalar.load(replace(access, guards=guards), *node.args)

    flat_where = conditions(each for each in where if each is not None)
    ops = tuple(
        replace(
            op.map_values(lambda value: scalar.rewrite(value, moved)),
            at=tuple(index.substitute(straight) for index in op.at),
            where=flat_where,
        )
        for op in nest.ops
    )
    extents = {n: extent for n, extent in nest.extents.items() if n != rows}
    extents[columns] *= nest.extents[rows]
    return Nest(ops, extents, tuple(n for n in nest.serial if n != rows), flat_where)


def _wastes_lanes(nest: Nest, columns: int, lanes: int) -> bool:
    """Whether it is a map whose rows are whole loads and stores, but no whole number of vectors."""
    accesses = (*nest.reads, *(op.write for op in nest.ops))
    if nest.serial or any(a.lookups or a.address.stride(columns) not in (0, 1) for a in accesses):
        return False
    width = nest.extents[columns].constant
    return bool(width and -(-width // lanes) * lanes >= _WASTEFUL * width)
