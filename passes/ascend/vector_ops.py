"""Lowers tile ops for the vector cores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.ascend.chip import BLOCK, STATUS_WORDS, VECTOR_CORES_PER_CUBE
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axis
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Space, Tensor
from npucc.dialects.tile import TileKernel, TileOp, ops_with_paths
from npucc.passes.ascend import combining, sorting, transfers
from npucc.passes.ascend.bounds import Extents, own_extents
from npucc.passes.ascend.builder import STORED_AS, Builder, ChipBuffer, Number
from npucc.passes.ascend.elements import held_as, narrowed
from npucc.passes.ascend.frame import Constant, Frame, Lanes, Value
from npucc.passes.ascend.ordering import axis_order
from npucc.passes.ascend.placement import Placement, allocate
from npucc.passes.ascend.tile_ops import is_load, ragged_edges, switch_of
from npucc.passes.ascend.vectorizer import Vectorizer

_LOOKUP = 1000  # the position of the first axis that stands for an index read from data


class VectorOps:
    """A scratch tensor that one op defines whole is just that op's value, laid out as it comes.

    The others are `shared`: they get a buffer of their own, which ops copy their values into.
    """

    def __init__(
        self, builder: Builder, kernel: TileKernel, arguments: Mapping[Tensor, ChipBuffer]
    ) -> None:
        self._builder, self._arguments, self._messages = builder, arguments, kernel.messages
        self._granule = BLOCK // min(4, *(tensor.dtype.bytes for tensor in kernel.arguments))
        self._placements: dict[Tensor, Placement] = {}
        self._results = {op.result for op in kernel.ops}
        self._shared = _written_in_parts(kernel)

    @contextmanager
    def reporting(self, cores: int, in_halves: bool) -> Iterator[None]:
        """Around the grid: each core keeps its worst failed check, and stores that at the end."""
        builder = self._builder
        if self._messages:
            status = builder.argument(Tensor((Index.of(cores * STATUS_WORDS),), DType.I32))
            self._failures = self._frame({}).dense(Constant(0, "i32"))
        yield
        if not self._messages:
            return
        with builder.each_half() if in_halves else nullcontext(0) as half:
            core = builder.arith("muli", builder.core(), VECTOR_CORES_PER_CUBE if in_halves else 1)
            words = builder.view(self._failures.buffer, [STATUS_WORDS])
            offset = builder.arith("muli", builder.arith("addi", core, half), STATUS_WORDS)
            builder.emit("ascend.store", words, builder.view(status, [STATUS_WORDS], offset=offset))

    def lower(self, op: TileOp) -> None:
        if 0 in op.parallel:
            self._placements[op.result] = self._undefined(op.result)
        elif is_load(op):
            self._load(op)
        elif op.kind is Kind.SCATTER and op.resume:
            self._store_update(op)
        elif op.kind is Kind.SORT and op.resume:
            sorting.merge_pieces(self._builder, op, self._arguments[op.result])
        elif op.kind is Kind.SORT:
            self._sort(op)
        else:
            self._write(op, *self._compute(op))

    def reserve(self, copy: TileOp) -> None:
        """Give a copy's result its place, for ops that are lowered before it."""
        (read,), extents, dtype = copy.reads, own_extents(copy), copy.result.dtype
        frame = self._frame(transfers.memory_order(read.address, extents))
        if is_load(copy):
            self._place(copy, frame.extents if extents else None, STORED_AS[dtype])
        else:
            self._place(copy, {p: extents[p] for p in frame.ordered(extents)}, held_as(dtype))

    def _frame(self, extents: Extents) -> Frame:
        return Frame(self._builder, extents, self._granule)

    def _undefined(self, tensor: Tensor) -> Placement:
        buffer = self._builder.alloc(STORED_AS[tensor.dtype], self._granule)
        return Placement(buffer, [0] * tensor.rank)

    def _load(self, op: TileOp) -> None:
        builder, (read,), extents = self._builder, op.values, own_extents(op)
        source = self._arguments[read.detail.tensor]
        frame = self._frame(transfers.memory_order(read.detail.address, extents))
        with ExitStack() as stack:
            if self._is_same_for_all_tiles(op):
                stack.enter_context(builder.outside_loops())
            if op.result not in self._shared:
                self._bind(op, frame.new(source.element, frame.extents))
            place = self._place(op, frame.extents if extents else None, source.element)
            if read.args:
                uniform = [builder.index(c) for c in op.where if c.axes.isdisjoint(extents)]
                stack.enter_context(builder.when(uniform))
            address, margins = self._looked_up(read)
            stack.enter_context(builder.when(margins))
            if place.padded:
                lanes = place.lanes(op.at, extents)
                transfers.transfer("ascend.load", frame, lanes, source, address, op.where)
            else:
                to = place.address(op.at)
                transfers.copy_elements(frame, source, address, place.buffer, to, op.where)

    def _store_update(self, op: TileOp) -> None:
        """`insert-dma` has left one box, whose place the scalar unit looks up."""
        _, update, *positions = op.values
        vectorizer = self._vectorizer(op, [update], own_extents(op))
        value = vectorizer.frame.as_number(vectorizer.value(update))
        place = scalar.load(replace(op.write, lookups=op.along), *positions)
        address, margins = self._looked_up(place)
        with self._builder.when(margins):
            self._store(op, value, address)

    def _store(self, op: TileOp, value: Value, address: Index) -> None:
        frame = self._frame(transfers.memory_order(address, _parallel_extents(op)))
        lanes = frame.in_rows(narrowed(frame, frame.in_rows(value), op.result.dtype))
        result = self._arguments[op.result]
        transfers.transfer("ascend.store", frame, lanes, result, address, ragged_edges(op))

    def _is_same_for_all_tiles(self, load: TileOp) -> bool:
        (read,) = load.values
        axes = [position for index in (*read.indices, *load.where) for position in index.axes]
        changes = read.args or read.detail.tensor in self._results or load.result in self._shared
        return not changes and min(axes, default=load.depth) >= load.depth

    def _looked_up(self, read: Scalar) -> tuple[Index, list[Number]]:
        """A read's address once the scalar unit has made its lookups, and their margins."""
        builder, access = self._builder, read.detail
        address, margins = access.address, []
        for position, (dim, lookup) in enumerate(zip(access.lookups, read.args), _LOOKUP):
            place, extent = self._placements[lookup.detail.tensor], access.tensor.shape[dim]
            at = builder.index(place.address(lookup.detail.indices))
            found = builder.to_index(transfers.element_at(builder, place.buffer, at))
            builder.axes[position] = found
            address += axis(position, extent) * access.tensor.layout[dim]
            margins += [found, builder.arith("subi", builder.index(extent - 1), found)]
        return address, margins

    def _vectorizer(
        self, op: TileOp, values: Iterable[Scalar], extents: Extents, combined: Collection[int] = ()
    ) -> Vectorizer:
        reads = [node.detail for node in scalar.walk(*values) if node.op == "read"]
        addresses = [self._placements[read.tensor].address(read.indices) for read in reads]
        frame = self._frame(axis_order(extents, [*addresses, op.write.address], combined))
        foreign = own_extents(op).keys() - extents.keys()
        where = [condition for condition in op.where if condition.axes.isdisjoint(foreign)]
        return Vectorizer(frame, self._placements, where, self._report)

    def _compute(self, op: TileOp) -> tuple[Frame, Value]:
        own, function = own_extents(op), combining.function_of(op)
        along = [op.depth + dim for dim in op.along if op.depth + dim in own]
        if op.kind is Kind.SCATTER:
            return self._scatter(op, along)
        reduced = combining.reduced_extents(op)
        term = op.term
        if op.kind is Kind.REDUCE:
            counts, masked = combining.ragged_counts(self._builder, op)
            term = combining.masked(op, masked)
        vectorizer = self._vectorizer(op, [term], own, [*reduced, *along])
        frame = vectorizer.frame
        is_narrow = op.result.dtype.is_float or self._is_held_narrow(op.result)
        stored_as = op.result.dtype if op.kind is Kind.MAP and is_narrow else None
        value = frame.as_number(vectorizer.value(term, stored_as))
        if op.kind is Kind.REDUCE:
            value = combining.reduce(frame, value, function, counts)
        elif along:
            value = combining.scan(frame, value, function, *along)
        return frame, value

    def _is_held_narrow(self, tensor: Tensor) -> bool:
        """Bytes stay bytes only where a frame's rows are whole blocks of them."""
        return tensor not in self._shared and self._granule == BLOCK

    def _scatter(self, op: TileOp, along: list[int]) -> tuple[Frame, Value]:
        own, (initial, *others) = own_extents(op), op.values
        parallel = {p: n for p, n in own.items() if p not in combining.reduced_extents(op)}
        points = {p: n for p, n in own.items() if p not in along}
        start = self._vectorizer(op, [initial], parallel)
        result = start.frame.private(start.frame.as_number(start.value(initial)))
        with self._builder.when(self._switch(op, points), unlikely=True):
            sources = self._vectorizer(op, others, points)
            update, *positions = (sources.frame.as_number(sources.value(x)) for x in others)
            combining.scatter(self._builder, op, result, points, update, positions)
        return start.frame, result

    def _sort(self, op: TileOp) -> None:
        word, place = (op.depth + dim for dim in op.along)
        rows = {p: n for p, n in own_extents(op).items() if p not in (word, place)}
        extents = rows | {place: own_extents(op).get(place, 1)}
        frame = sorting.in_whole_runs(self._frame(extents))
        vectorizer = Vectorizer(frame, self._placements, op.where, self._report)
        words = list(map(vectorizer.value, op.values))
        real = vectorizer.real_lanes() if op.where or frame.padded != extents else None
        ordered = sorting.sorted_rows(frame, words, sorting.significant_bits(op), real)
        for number, lanes in enumerate(ordered):
            self._write(sorting.word_of(op, number), self._frame(extents), lanes)

    def _switch(self, op: TileOp, points: Extents) -> list[Number]:
        """A margin that is negative if all of a scatter's updates on this tile are switched off."""
        if (on := switch_of(op.values[-1])) is None or op.may_fail:
            return []
        axes = {p: n for p, n in points.items() if p in scalar.axes_used(scalar.walk(on))}
        vectorizer = self._vectorizer(op, [on], axes)
        on &= scalar.holds(*vectorizer.where)
        highest = _highest(vectorizer.frame, vectorizer.value(on), chosen=0, other=-1)
        return [self._builder.to_index(transfers.element_at(self._builder, highest.buffer, 0))]

    def _report(self, frame: Frame, check: Scalar, failed: Value) -> None:
        worst = _highest(frame, failed, self._messages.index(check.detail.message) + 1, other=0)
        failures = frame.flat(self._failures)
        self._builder.emit(
            "ascend.binary", failures, frame.shaped(worst, 1), failures, function="max"
        )

    def _write(self, op: TileOp, frame: Frame, value: Value) -> None:
        if op.result.space is Space.GLOBAL:
            self._store(op, value, op.write.address)
            return
        dtype, where, parallel = op.result.dtype, ragged_edges(op), _parallel_extents(op)
        if dtype.is_float and dtype is not DType.F32:
            value = narrowed(frame, value, dtype)
            value = frame.cast(value, "f32") if op.result in self._shared else value
        if op.result not in self._shared:
            lanes = frame.dense(value)
            borrowed = any(
                self._placements[t].buffer is lanes.buffer for t in self._shared & {*op.operands}
            )
            self._bind(op, frame.private(lanes, lanes.strides) if borrowed else lanes)
            return
        rows = {p: n for p, n in frame.extents.items() if p in parallel}
        place = self._place(op, rows, value.element)
        to = place.address(op.at)
        frame = self._frame(transfers.memory_order(to, parallel))
        part = place.lanes(op.at, parallel)
        if place.padded and frame.has_rows(part):
            transfers.transfer("ascend.copy", frame, frame.in_rows(value), place.buffer, to, where)
        elif transfers.is_one_run(frame, part, where):
            packed = frame.packed(frame.dense(value))
            transfers.transfer("ascend.copy", frame, packed, place.buffer, to, where)
        else:
            lanes = frame.dense(value)
            at = transfers.address_in(lanes, frame.extents)
            transfers.copy_elements(frame, lanes.buffer, at, place.buffer, to, where)

    def _bind(self, op: TileOp, lanes: Lanes) -> None:
        strides = [lanes.strides.get(op.depth + dim, 0) for dim in range(op.result.rank)]
        self._placements[op.result] = Placement(lanes.buffer, strides, lanes.offset)

    def _place(self, op: TileOp, rows: Extents | None, element: str) -> Placement:
        if op.result not in self._placements:
            with self._builder.outside_loops(keep=self._builder.tile_nesting):
                self._placements[op.result] = allocate(self._frame({}), op, rows, element)
        return self._placements[op.result]


def _parallel_extents(op: TileOp) -> dict[int, int]:
    return {p: n for p, n in own_extents(op).items() if p < op.depth + len(op.parallel)}


def _highest(frame: Frame, mask: Value, chosen: int, other: int) -> Lanes:
    """One i32: `chosen` if the mask holds anywhere on the tile, and else the lower `other`."""
    numbers = frame.select(mask, Constant(chosen, "i32"), Constant(other, "i32"))
    counts = {p: frame.extents[p] for p in frame.ordered({*numbers.strides, frame.last})}
    highest = combining.reduce(frame, numbers, "max", counts)
    assert isinstance(highest, Lanes)
    return highest


def _written_in_parts(kernel: TileKernel) -> set[Tensor]:
    """The scratch tensors with several writers, or that a loop fills for ops after it."""
    paths = dict(ops_with_paths(kernel.body))
    writers = Counter(op.result for op in paths)
    homes = {op.result: path for op, path in paths.items()}
    found = {tensor for tensor, count in writers.items() if count > 1}
    found |= {op.result for op in paths if op.at != op.axes[: len(op.parallel)]}
    found |= {op.result for op in paths if op.kind is Kind.SORT}
    for op, path in paths.items():
        found |= {t for t in op.operands if t in homes and path[: len(homes[t])] != homes[t]}
    return {tensor for tensor in found if tensor.space is Space.SCRATCH}
