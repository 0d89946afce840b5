"""The `reuse-buffers` pass."""

from dataclasses import dataclass, field

from torch_mlir import ir
from torch_mlir.dialects import memref

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import MemorySpace
from npucc.dialects.ascend.footprint import VIEWS, allocation_of, buffer_bytes
from npucc.passes.ascend.level import LEGALIZED
from npucc.passes.base import Pass

_SMALL = 64  # elements
_KEPT_BYTES = 12 << 10


@dataclass
class _Life:
    """When a buffer is in use. Ops are ten ticks apart, read at 0 and write at 1."""

    buffer: ir.Value
    blocks: list[ir.Block]
    ticks: list[int] = field(default_factory=list)

    def overlaps(self, other: "_Life") -> bool:
        return min(self.ticks) <= max(other.ticks) and min(other.ticks) <= max(self.ticks)


@dataclass(frozen=True)
class ReuseBuffers(Pass):
    """Let values that are never alive together share a buffer, in place where lanes line up.

        %a = memref.alloc() : memref<64xf32, "ub">
        "ascend.unary"(%x, %a) {function = "exp"}
        %b = memref.alloc() : memref<64xf32, "ub">
        "ascend.unary"(%a, %b) {function = "sqrt"}

    becomes

        %a = memref.alloc() : memref<64xf32, "ub">
        "ascend.unary"(%x, %a) {function = "exp"}
        "ascend.unary"(%a, %a) {function = "sqrt"}
    """

    takes = (LEGALIZED,)

    def run(self, module: ir.Module) -> None:
        for function in module.body:
            groups: list[list[_Life]] = []
            lives = _lives(function.regions[0].blocks[0])
            for life in sorted(lives, key=lambda life: -memrefs.shape_of(life.buffer)[0]):
                fitting = (group for group in groups if _may_join(life, group))
                if (group := next(fitting, None)) is None:
                    groups.append([life])
                else:
                    group.append(life)
            for group in groups:
                _share(group)


def _lives(body: ir.Block) -> list[_Life]:
    lives: dict[ir.Value, _Life] = {}
    clock, stored = 0, list[_Life]()

    def visit(blocks: list[ir.Block]) -> set[ir.Value]:
        nonlocal clock
        touched: set[ir.Value] = set()
        for op in blocks[-1].operations:
            start = clock = clock + 10
            if op.name == "memref.alloc" and memrefs.space_of(op.result) == MemorySpace.UNIFIED:
                lives[op.result] = _Life(op.result, blocks)
            elif isinstance(op, ops.TwoCopies):
                lives.pop(op.buffer, None)
            elif isinstance(op, ops.EachHalf):
                touched |= visit([*blocks, op.body.blocks[0]])
            elif len(op.regions):
                # What comes from outside a loop must survive all of its turns.
                for buffer in visit([*blocks, op.regions[0].blocks[0]]):
                    if len(lives[buffer].blocks) <= len(blocks):
                        lives[buffer].ticks += [start, clock]
                        touched.add(buffer)
            elif op.name not in VIEWS:
                for buffer, tick in _uses(op):
                    if buffer in lives:
                        lives[buffer].ticks.append(clock + tick)
                        touched.add(buffer)
                        if isinstance(op, ops.Store) and len(blocks) == 1:
                            stored.append(lives[buffer])
        return touched

    visit([body])
    room = _KEPT_BYTES
    for life in sorted(stored, key=lambda each: buffer_bytes(each.buffer)):
        if (room := room - buffer_bytes(life.buffer)) >= 0:
            life.ticks.append(clock + 1)  # its next value would wait for the store's latency
    return [life for life in lives.values() if life.ticks]


def _uses(op: ir.OpView) -> list[tuple[ir.Value, int]]:
    views = [operand for operand in op.operands if memrefs.is_buffer(operand)]
    return [
        (allocation_of(view), 0 if n + 1 < len(views) and _in_step(op, view, views[-1]) else 1)
        for n, view in enumerate(views)
    ]


def _in_step(op: ir.OpView, source: ir.Value, destination: ir.Value) -> bool:
    """Whether each lane is read just before the same lane of the destination is written."""

    def layout(view: ir.Value) -> tuple:
        return memrefs.shape_of(view), view.type.get_strides_and_offset()

    return isinstance(op, ops.LANEWISE) and layout(source) == layout(destination)


def _may_join(life: _Life, group: list[_Life]) -> bool:
    """The vendor sizes its temporaries by whole buffers, so a small value avoids a large one."""
    mine, theirs = life.buffer, group[0].buffer
    return (
        memrefs.element_of(mine) == memrefs.element_of(theirs)
        and memrefs.shape_of(theirs)[0] <= max(2 * memrefs.shape_of(mine)[0], _SMALL)
        and not any(map(life.overlaps, group))
    )


def _share(group: list[_Life]) -> None:
    """Move the first and largest buffer where all can see it, and let it stand for the others."""
    largest, *others = group
    if not others:
        return
    common = [level[0] for level in zip(*(life.blocks for life in group)) if _all_equal(level)]
    largest.buffer.owner.move_before(common[-1].operations[0])
    for life in others:
        alloc, replacement = life.buffer.owner, largest.buffer
        if replacement.type != life.buffer.type:
            with ir.InsertionPoint(alloc):
                replacement = _prefix(replacement, life.buffer.type)
        life.buffer.replace_all_uses_with(replacement)
        alloc.erase()


def _all_equal(blocks: tuple[ir.Block, ...]) -> bool:
    return all(block == blocks[0] for block in blocks)


def _prefix(buffer: ir.Value, type_: ir.Type) -> ir.Value:
    return memref.ReinterpretCastOp(type_, buffer, [], [], [], [0], type_.shape, [1]).result
