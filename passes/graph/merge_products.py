"""The `merge-products` pass."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, axes_of, axis, dot, product, unflatten
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights, read_once
from npucc.passes.analysis.epilogues import epilogue_of, is_one_round, taker_of
from npucc.passes.analysis.roles import Roles, is_plain, plain_operands, roles_of, unit_of
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class MergeProducts(GraphPass):
    """Makes one wide product of those that multiply one matrix by different weights.

        %q = contract<8x4> over 6 { %x, %wq }        %w = map<6x6> { %wq beside %wk }
        %k = contract<8x2> over 6 { %x, %wk }   ->   %y = contract<8x6> over 6 { %x, %w }
        ... %k[d0, d1] ...                           ... %y[d0, d1 + 4] ...

    So attention's three projections are one launch. Each may have a bias and be rounded. Of those
    with other work after them only the sums are joined, if they are few and would not share a
    kernel anyway. `weights` are the positions of constant inputs.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant = made_of_weights(graph, self.weights)
        weights = read_once(graph, constant)
        calls = (stage for stage in graph.stages if stage.result not in constant)
        siblings = _families(_Projection.of(stage, graph, weights) for stage in calls)

        added: dict[Stage, list[Stage]] = {}
        places: dict[Tensor, tuple[_Projection, Tensor, Index]] = {}
        for family in (x for each in siblings for x in self._to_merge(each, graph, weights)):
            stages = added[family[0].contract] = list(_merged(family))
            for each, start in zip(family, _starts(family)):
                places[each.finish.result] = each, stages[-1].result, start

        def moved(access: Access) -> Access:
            projection, wide, start = places[access.tensor]
            return projection.within(wide, start, access)

        def updated(stage: Stage) -> Stage:
            if places.keys().isdisjoint(stage.operands):
                return stage
            return stage.map_accesses(lambda a: moved(a) if a.tensor in places else a)

        stages = [updated(new) for stage in graph.stages for new in added.get(stage, [stage])]
        # The weights of a later product may have been made after the first.
        stages.sort(key=lambda stage: stage.result not in constant)
        return graph.with_stages(stages) if added else graph

    def _to_merge(
        self, siblings: list[_Projection], graph: Graph, weights: Collection[Tensor]
    ) -> list[list[_Projection]]:
        finished = _families(plain := [each.finished(graph, weights) for each in siblings])
        if all(plain) and len({each.finish.result.dtype for each in filter(None, plain)}) == 1:
            return finished
        products = [each.contract for each in siblings]
        unit = unit_of(products[0], self.target)
        if not unit or not all(is_one_round(each, unit, self.target) for each in products):
            return finished
        epilogues = Counter(stage for each in products for stage in epilogue_of(each, graph))
        meet = max(epilogues.values(), default=0) > 1
        return finished if meet and not taker_of(products[0], graph, self.target) else [siblings]


@dataclass(frozen=True)
class _Projection:
    """A product with weights of its own. `finish` is itself, or adds its bias and rounds it."""

    contract: Stage
    roles: Roles
    finish: Stage
    bias: Access | None

    @staticmethod
    def of(stage: Stage, graph: Graph, weights: Collection[Tensor]) -> _Projection | None:
        roles = roles_of(stage)
        if roles is None or roles.batch or stage.where or not plain_operands(stage):
            return None
        is_free = roles.right.tensor in weights and _may_move(stage.result, graph)
        return _Projection(stage, roles, stage, None) if is_free else None

    def finished(self, graph: Graph, weights: Collection[Tensor]) -> _Projection | None:
        stage, roles, readers = self.contract, self.roles, graph.consumers[self.contract.result]
        if len(readers) != 1:
            return None
        (finish,), sums = readers, scalar.load(stage.write)
        if finish.kind is not Kind.MAP or finish.extents != stage.result.shape:
            return None
        value, bias = finish.term, None
        if value.op == "narrow" and value.detail is finish.result.dtype:
            (value,) = value.args
        if value.op == "add" and is_plain(value.args[1]):
            value, bias = value.args[0], value.args[1].detail
        if value is not sums or (bias is not None and not bias.axes <= {*roles.columns}):
            return None
        is_free = _may_move(finish.result, graph) and (not bias or bias.tensor in weights)
        return _Projection(stage, roles, finish, bias) if is_free else None

    def shape(self, side: Sequence[int]) -> Shape:
        return tuple(self.roles.extents[position] for position in side)

    @property
    def depth(self) -> list[int]:
        return sorted(self.roles.depth)

    @property
    def left(self) -> Scalar:
        """On the axes of a merged product: the rows, one axis of columns, and the depth."""
        rows = self.roles.rows
        axes = *axes_of(self.shape(rows)), *axes_of(self.shape(self.depth), len(rows) + 1)
        return scalar.substitute(scalar.load(self.roles.left), dict(zip(rows + self.depth, axes)))

    @property
    def family(self) -> Hashable:
        accesses = self.roles.right, self.contract.write, self.finish.write, self.bias
        dtypes = tuple(access and access.tensor.dtype for access in accesses)
        return self.left, self.shape(self.roles.rows), self.shape(self.depth), dtypes

    def within(self, wide: Tensor, start: Index, access: Access) -> Access:
        """Where an element of its result lies in `wide`, whose columns it has from `start`."""
        rows, columns = self.roles.rows, self.roles.columns
        column = dot((access.indices[n] for n in columns), dense_strides(self.shape(columns)))
        indices = *(access.indices[n] for n in rows), start + column
        return replace(access, tensor=wide, indices=indices)


def _families(projections: Iterable[_Projection | None]) -> list[list[_Projection]]:
    families: dict[Hashable, list[_Projection]] = defaultdict(list)
    for each in filter(None, projections):
        families[each.family].append(each)
    return [each for each in families.values() if len(each) > 1]


def _may_move(tensor: Tensor, graph: Graph) -> bool:
    reads = (access for user in graph.consumers[tensor] for access in user.reads)
    looked_up = any(access.lookups for access in reads if access.tensor is tensor)
    return not looked_up and tensor not in graph.outputs


def _starts(family: Sequence[_Projection]) -> list[Index]:
    """Each one's first column, and then the number of all the columns."""
    widths = (product(each.shape(each.roles.columns)) for each in family)
    return list(itertools.accumulate(widths, initial=ZERO))


def _merged(family: Sequence[_Projection]) -> Iterator[Stage]:
    first, width = family[0], _starts(family)[-1]
    rows, depth = first.shape(first.roles.rows), first.shape(first.depth)
    shape, column = (*rows, width), axis(len(rows), width)
    origins = tuple(dict.fromkeys(origin for each in family for origin in each.finish.origins))

    yield (weights := _side_by_side(family, [each.roles.right for each in family], depth))
    right = scalar.read(weights.result, [*axes_of(depth, len(shape)), column])
    sums = Tensor(shape, first.contract.result.dtype, dense_strides(shape))
    yield (contract := Stage(Kind.CONTRACT, sums, (first.left, right), depth, origins=origins))
    if first.finish is first.contract:
        return
    value = scalar.load(contract.write)
    if biases := [each.bias for each in family if each.bias is not None]:
        yield (bias := _side_by_side(family, biases, ()))
        value += scalar.read(bias.result, [column])
    yield Stage(Kind.MAP, replace(sums, dtype=first.finish.result.dtype), (value,), origins=origins)


def _side_by_side(family: Sequence[_Projection], parts: Sequence[Access], depth: Shape) -> Stage:
    """A map over `depth` and all the columns, which has each projection's part in its own."""
    starts, dtype = _starts(family), parts[0].tensor.dtype
    shape = (*depth, starts[-1])
    *deep, column = axes_of(shape)
    value = scalar.const(0, dtype)
    for each, part, (start, end) in zip(family, parts, itertools.pairwise(starts)):
        columns = each.roles.columns
        axes = dict(zip(columns, unflatten(column - start, each.shape(columns))))
        read = scalar.substitute(scalar.load(part), axes | dict(zip(each.depth, deep)))
        value = scalar.guarded([column - start, end - 1 - column], read, value)
    result = Tensor(shape, dtype, dense_strides(shape))
    return Stage(Kind.MAP, result, (value,), origins=family[0].contract.origins)
