"""Fetches the right operand ahead of its use: as a stream, or the next block bit by bit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Axis, Index, dot, product, unflatten
from npucc.dialects.tensor import Space, Tensor, dense_strides
from npucc.passes.analysis.locality import walk_of
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.memory import LINE_BYTES, MemoryOps

_MOST_STREAMS = 4  # prefetches in one pass of the inner loop
_WORTH_BYTES = 64 << 10
_AHEAD_BYTES = 3072  # of a stream: what memory delivers while one request is under way


def is_worth_fetching(tensor: Tensor) -> bool:
    return tensor.space is Space.GLOBAL and tensor.typical_bytes >= _WORTH_BYTES


def fetch_beyond(memory: MemoryOps, tensor: Tensor, address: Index) -> None:
    """For a load that starts a line of a stream, ask once for a later line."""
    builder, size = memory.builder, tensor.dtype.bytes

    def fetched() -> Value:
        builder.prefetch(pointer, level=1)
        return pointer

    if address.offset * size % LINE_BYTES == 0:
        pointer = memory.pointer(tensor, address + _AHEAD_BYTES // size)
        builder.remembered(("prefetch", pointer), fetched)


@dataclass(frozen=True)
class Prefetcher:
    """The block is cut into contiguous pieces, and each register block walks `streams` of them.

    A prefetch never faults, so its address may be anywhere and sizes may be hints.
    """

    memory: MemoryOps
    tensor: Tensor
    start: Index
    """The address of the run of memory that the axes in `runs` choose."""
    runs: dict[int, int]
    pieces_per_run: int
    piece_bytes: int
    streams: int
    bytes_per_step: float

    @staticmethod
    def plan(
        memory: MemoryOps,
        tensor: Tensor,
        address: Index,
        extents: Mapping[int, Index],
        blocks: int,
        steps: int,
        interval: int,
    ) -> Prefetcher | None:
        """The axes in `extents` walk the block. It is used by `blocks` register blocks of `steps`
        steps each, which can prefetch once in `interval` steps.
        """
        if not is_worth_fetching(tensor):
            return None
        run, runs = 1.0, dict[int, int]()
        for step, position in walk_of(address).steps:
            if position in extents and not runs and step <= run:
                run += step * (extents[position].hint - 1)
            elif position in extents:
                runs = {position: max(1, extents[position].hint), **runs}
        run_bytes, count = max(1, run) * tensor.dtype.bytes, math.prod(runs.values())
        pieces = max(blocks // count, math.ceil(run_bytes * interval / (steps * LINE_BYTES)))
        piece = math.ceil(run_bytes / pieces)
        streams = min(_MOST_STREAMS, math.ceil(count * pieces / blocks))
        start = address.substitute({n: ZERO for n in extents if n not in runs})
        start = start.substitute(_next_block(start, extents))
        return Prefetcher(memory, tensor, start, runs, pieces, piece, streams, piece / steps)

    def pointers(self, block: Value) -> list[Value]:
        """Where the streams of the register block with this number start."""
        builder, indices = self.memory.builder, self.memory.indices
        counts = [*map(Index.of, self.runs.values()), Index.of(self.pieces_per_run)]
        first, pointers = builder.elementwise("arith.muli", block, self.streams), []
        for stream in range(self.streams):
            number = builder.elementwise("arith.addi", first, stream)
            number = builder.elementwise("arith.minsi", number, product(counts).hint - 1)
            *run, piece = unflatten(indices.bind(number, product(counts)), counts)
            address = self.start.substitute(dict(zip(self.runs, run)))
            offset = indices.value(piece * self.piece_bytes)
            pointers.append(
                builder.offset(self.memory.pointer(self.tensor, address), offset, DType.I8)
            )
        return pointers

    def fetch(self, pointers: list[Value], step: Index) -> None:
        builder = self.memory.builder
        scales = step.parts.items()
        moved = dot(
            (Index.of(1 if atom is None else atom) for atom, _ in scales),
            (Index.of(math.ceil(scale.hint * self.bytes_per_step)) for _, scale in scales),
        )
        for pointer in pointers:
            for term in self.memory.indices.terms(moved):
                pointer = builder.offset(pointer, term, DType.I8)
            builder.prefetch(pointer, level=2)


def _next_block(address: Index, own: Mapping[int, Index]) -> dict[int, Index]:
    """The grid and loop axes that move `address`, counted on by one."""
    atoms = (a for a in address.parts if isinstance(a, Axis) and a.position not in own)
    outer = sorted(atoms, key=lambda atom: atom.position)
    counts = [atom.extent for atom in outer]
    following = unflatten(dot(map(Index.of, outer), dense_strides(counts)) + 1, counts)
    return {atom.position: index for atom, index in zip(outer, following)}
