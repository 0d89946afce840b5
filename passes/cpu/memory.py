"""Loads and stores: whole vectors where lanes are neighbours, shuffles where they are near."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axis, conditions, within
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.passes.cpu import elements, shuffles
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.indices import LANE, Indices, at_lane, constant_lanes

LINE_BYTES = 64
PAGE_BYTES = 4096
MARGIN_BYTES = 512
"""Readable bytes around the scratchpad, so that a vector may hang over a buffer's end unmasked."""
LONGEST_SHUFFLE = 7
"""The longest stride for which loading everything between the lanes beats loading each lane."""


class MemoryOps:
    def __init__(
        self,
        indices: Indices,
        bases: dict[Tensor, Value],
        harmless: Value,
        streamed: Collection[Tensor],
    ) -> None:
        """`harmless` is where a load goes when its guards fail. `streamed` bypass the caches."""
        self.indices, self.builder = indices, indices.builder
        self.bases, self.harmless, self.streamed = bases, harmless, streamed

    def load(self, access: Access, lookups: Sequence[Value], lanes: int) -> Value:
        """A vector of `lanes`, or a scalar if they would all be the same."""
        raw = self.load_bits(access, lookups, lanes)
        return elements.widen(self.builder, raw, access.tensor.dtype)

    def load_bits(self, access: Access, lookups: Sequence[Value], lanes: int) -> Value:
        """What `load` gives, as memory holds it."""
        tensor, address, guards = access.tensor, access.address, access.guards
        moved = self._looked_up(access, lookups)
        if moved is None and is_mapped(tensor, address):
            guards = ()
        first = at_lane(address, 0)
        offsets = None if moved and moved.lanes else constant_lanes(address - first)
        if offsets is not None and not any(offsets):
            raw = self._scalar(tensor, first, moved, bool(guards))
        elif offsets == list(range(lanes)):
            raw = self._vector(tensor, address, moved, guards, lanes)
        elif offsets and max(offsets) - min(offsets) < LONGEST_SHUFFLE * lanes and moved is None:
            raw = self._shuffled(tensor, first, offsets, guards)
        else:
            moves = [moved and self.builder.extract(moved, n) for n in range(lanes)]
            each = [
                self._scalar(tensor, at_lane(address, n), moves[n], bool(guards))
                for n in range(lanes)
            ]
            raw = self.builder.pure("vector.from_elements", each[0].dtype, lanes, each)
        return raw

    def load_fields(self, first: Access, count: int, lanes: int) -> list[Value]:
        """`first` and the elements after it, which fill the gaps between its lanes."""
        runs = (at_lane(first.address, 0) + n * lanes + axis(LANE, lanes) for n in range(count))
        pieces = [self._vector(first.tensor, run, None, (), lanes) for run in runs]
        picks = (range(field, count * lanes, count) for field in range(count))
        raws = (self._picked(first.tensor, pieces, list(places)) for places in picks)
        return [elements.widen(self.builder, raw, first.tensor.dtype) for raw in raws]

    def store(
        self, access: Access, value: Value, lanes: int, lookups: Sequence[Value] = ()
    ) -> None:
        """Store the lanes whose guards hold. `value` must already be narrowed."""
        if uniform := [guard for guard in access.guards if LANE not in guard.axes]:
            rest = replace(access, guards=tuple(g for g in access.guards if g not in uniform))
            return self.indices.when(uniform, partial(self.store, rest, value, lanes, lookups))
        builder, tensor, address = self.builder, access.tensor, access.address
        raw = elements.shrink(builder, value, tensor.dtype)
        pointer = partial(self.pointer, tensor, moved=self._looked_up(access, lookups))
        count = _leading_lanes(access.guards, lanes)
        if count == 0:
            return
        if LANE not in address.axes:
            builder.store("llvm.store", raw, pointer(address))
        elif address.stride(LANE) != 1:
            for n in range(count or lanes):
                write = partial(
                    builder.store,
                    "llvm.store",
                    builder.extract(raw, n),
                    pointer(at_lane(address, n)),
                )
                self.indices.when(conditions(at_lane(guard, n) for guard in access.guards), write)
        elif count == lanes and tensor in self.streamed and at_lane(address, 0) % lanes == 0:
            builder.stream(builder.broadcast(raw, lanes), pointer(at_lane(address, 0)))
        elif count is None:
            mask, raw = self.indices.holds(access.guards), builder.broadcast(raw, lanes)
            builder.store("llvm.intr.masked.store", raw, pointer(at_lane(address, 0)), mask)
        else:
            raw = builder.broadcast(raw, lanes)
            raw = raw if count == lanes else shuffles.pick(builder, [raw], range(count))
            builder.store("llvm.store", raw, pointer(at_lane(address, 0)))

    def store_all(self, writes: Sequence[tuple[Access, Value]], lanes: int) -> None:
        """Store several vectors, interleaving those that together fill a run of memory."""
        pending = {access.address: (access, value) for access, value in writes}
        while pending:
            address, (access, value) = next(iter(pending.items()))
            stride = (address.stride(LANE) or Index.of(0)).constant or 0
            fields = [address + field for field in range(min(stride, LONGEST_SHUFFLE + 1))]
            complete = len(fields) == stride > 1 and pending.keys() >= set(fields)
            if access.guards or not complete:
                self.store(*pending.pop(address), lanes)
                continue
            vectors = [self.builder.broadcast(pending.pop(field)[1], lanes) for field in fields]
            for start in range(0, stride * lanes, lanes):
                places = [n % stride * lanes + n // stride for n in range(start, start + lanes)]
                run = flat_access(access.tensor, at_lane(address, 0) + start + axis(LANE, lanes))
                self.store(run, shuffles.pick(self.builder, vectors, places), lanes)

    def stream_run(
        self, write: Access, read: Access, count: Value, each_line: Callable[[Value], None]
    ) -> None:
        """Copy `count` elements, with the whole lines among them going past the caches.

        `each_line` is given how many elements lie before that line.
        """
        builder, op, size = self.builder, self.builder.elementwise, write.tensor.dtype.bytes
        ends = [self.pointer(access.tensor, access.address) for access in (write, read)]
        nbytes = op("arith.muli", op("arith.maxsi", count, 0), size)
        address = builder.pure("llvm.ptrtoint", DType.I64, 0, ends[:1])
        head = op(
            "arith.minsi", op("arith.andi", op("arith.subi", 0, address), LINE_BYTES - 1), nbytes
        )
        tail = op("arith.andi", op("arith.subi", nbytes, head), LINE_BYTES - 1)
        stop = op("arith.subi", nbytes, tail)

        def line(at: Value, state: list[Value]) -> list[Value]:
            each_line(op("arith.divui", at, size))
            destination, source = (builder.offset(end, at, DType.I8) for end in ends)
            builder.stream(
                builder.load("llvm.load", DType.I32, LINE_BYTES // 4, source), destination
            )
            return state

        builder.loop(head, stop, LINE_BYTES, [], line)
        for start, length in ((builder.constant(0), head), (stop, tail)):
            destination, source = (builder.offset(end, start, DType.I8) for end in ends)
            builder.copy(destination, source, length)

    def prefetch(self, tensor: Tensor, addresses: Sequence[Index]) -> None:
        """Ask for the cache lines at `addresses`, once each. They need not be mapped."""
        per_line = LINE_BYTES // tensor.dtype.bytes
        lines = {(at - at.offset, at.offset // per_line): at for at in reversed(addresses)}
        for address in reversed(lines.values()):
            self.builder.prefetch(self.pointer(tensor, address), level=1)

    def pointer(self, tensor: Tensor, address: Index, moved: Value | None = None) -> Value:
        pointer, dtype = self.bases[tensor], elements.in_memory(tensor.dtype)
        terms = self.indices.terms(address) if address != 0 else []
        if moved:  # after what changes less often, and before the constant
            varying = [term for term in terms if term.depth]
            terms = [
                *sorted([*varying, moved], key=attrgetter("depth")),
                *(x for x in terms if not x.depth),
            ]
        for term in terms:
            pointer = self.builder.offset(pointer, term, dtype)
        return pointer

    def _scalar(self, tensor: Tensor, address: Index, moved: Value | None, guarded: bool) -> Value:
        builder, pointer = self.builder, self.pointer(tensor, address, moved)
        if guarded and (moved or not is_mapped(tensor, address)):
            offset = self.indices.value(address)
            offset = builder.elementwise("arith.addi", offset, moved) if moved else offset
            size = builder.elementwise("arith.maxsi", self.indices.value(tensor.span), 0)
            pointer = self._or_harmless(builder.compare(CmpIPredicate.ult, offset, size), pointer)
        return builder.load("llvm.load", elements.in_memory(tensor.dtype), 0, pointer)

    def _vector(
        self,
        tensor: Tensor,
        address: Index,
        moved: Value | None,
        guards: Sequence[Index],
        lanes: int,
    ) -> Value:
        builder, dtype = self.builder, elements.in_memory(tensor.dtype)
        pointer = self.pointer(tensor, at_lane(address, 0), moved)
        if uniform := [guard for guard in guards if LANE not in guard.axes]:
            pointer = self._or_harmless(self.indices.holds(uniform), pointer)
        if varying := [guard for guard in guards if LANE in guard.axes]:
            mask, zeros = self.indices.holds(varying), builder.constant((0,) * lanes, dtype)
            return builder.load("llvm.intr.masked.load", dtype, lanes, pointer, mask, zeros)
        return builder.load("llvm.load", dtype, lanes, pointer)

    def _shuffled(
        self, tensor: Tensor, first: Index, offsets: Sequence[int], guards: Sequence[Index]
    ) -> Value:
        """Load the run that the lanes lie in, and not an element beyond it."""
        lowest, length = min(offsets), max(offsets) - min(offsets) + 1
        width = len(offsets) if tensor.space is Space.SCRATCH else min(len(offsets), length)
        starts = [max(0, min(start, length - width)) for start in range(0, length, width)]
        pieces = []
        for start in starts:
            run, needed = first + lowest + start + axis(LANE, width), guards
            if any(LANE in guard.axes for guard in guards):
                needed = () if is_mapped(tensor, run) else within(run, tensor.span)
            pieces.append(self._vector(tensor, run, None, needed, width))
        places = (offset - lowest for offset in offsets)
        picks = [n // width * width + n - starts[n // width] for n in places]
        return self._picked(tensor, pieces, picks)

    def _picked(self, tensor: Tensor, pieces: Sequence[Value], picks: Sequence[int]) -> Value:
        if pieces[0].lanes == len(picks) == 8 and len(pieces) == 2 and tensor.dtype.bytes == 4:
            return shuffles.pick_within_halves(self.builder, pieces, picks)
        return shuffles.pick(self.builder, pieces, picks)

    def _looked_up(self, access: Access, lookups: Sequence[Value]) -> Value | None:
        """How many elements the data in `lookups` adds to the address."""
        op, moved = self.builder.elementwise, None
        for dim, value in zip(access.lookups, lookups, strict=True):
            wide = value if value.dtype is DType.I64 else op("arith.extsi", value, dtype=DType.I64)
            step = op("arith.muli", wide, self.indices.value(access.tensor.layout[dim]))
            moved = step if moved is None else op("arith.addi", moved, step)
        return moved

    def _or_harmless(self, condition: Value, pointer: Value) -> Value:
        return self.builder.pure("llvm.select", None, 0, [condition, pointer, self.harmless])


def flat_access(tensor: Tensor, address: Index, guards: tuple[Index, ...] = ()) -> Access:
    """An access to `address`, in a tensor that has a dim of stride one."""
    dim = tensor.layout.index(Index.of(1))
    indices = tuple(address if each == dim else Index.of(0) for each in range(tensor.rank))
    return Access(tensor, indices, guards)


def is_mapped(tensor: Tensor, address: Index) -> bool:
    """Whether loading from `address` is sure not to fault."""
    margin = MARGIN_BYTES // tensor.dtype.bytes if tensor.space is Space.SCRATCH else 0
    return (address + margin).below(tensor.span + 2 * margin)


def _leading_lanes(guards: Sequence[Index], lanes: int) -> int | None:
    """How many lanes pass, if that is known. A store is only ever guarded at its end."""
    masks = [constant_lanes(guard) for guard in guards]
    if not all(masks):
        return None
    return min([lanes, *(sum(value >= 0 for value in mask or ()) for mask in masks)])
