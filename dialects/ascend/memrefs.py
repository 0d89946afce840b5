"""What the `ascend` dialect asks of an operand, and the rules that its ops share about them."""

from collections.abc import Collection, Iterator, Mapping

from torch_mlir import ir

from npucc.dialects.ascend import cube, instructions
from npucc.dialects.ascend.chip import FRACTAL, MemorySpace

Problems = Iterator[str]

BOUND = "bound"
"""Marks a `memref.load` from an input of how many turns a loop may skip. In a "mix" kernel all
three cores of a block make it. An estimate takes it as zero."""


def is_buffer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def element_of(value: ir.Value) -> str:
    return str(value.type.element_type if is_buffer(value) else value.type)


def space_of(value: ir.Value) -> str | None:
    space = value.type.memory_space if is_buffer(value) else None
    return space.value if isinstance(space, ir.StringAttr) else None


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return tuple(value.type.shape) if is_buffer(value) else ()


def element_bytes(value: ir.Value) -> int:
    return instructions.ELEMENT_BITS[element_of(value)] // 8


def fractal_width(tile: ir.Value) -> int:
    return instructions.per_block(element_of(tile)) if space_of(tile) == MemorySpace.L1 else FRACTAL


def longest_transposed(element: str) -> int:
    return instructions.MOST_REPEATS * instructions.per_block(element)


def is_bias(tile: ir.Value) -> bool:
    """Whether this is a whole buffer of one row, which L1 holds as it is and not in fractals."""
    return shape_of(tile)[0] == 1 and not isinstance(tile.type.layout, ir.StridedLayoutAttr)


def may_overrun_l0b(transposed_tile: ir.Value, n: int | ir.Value) -> bool:
    """Whether multiplying by `n` columns of this tile can go wrong. All of them never does."""
    if isinstance(n, ir.OpResult) and n.owner.name == "arith.constant":
        n = n.owner.attributes["value"].value
    columns, depth = shape_of(transposed_tile)
    known = n if isinstance(n, int) else None
    return cube.may_overrun_l0b(columns, depth * element_bytes(transposed_tile), known)


def broadcast_dims(source: ir.Value, destination: ir.Value) -> list[int]:
    pairs = zip(shape_of(source), shape_of(destination))
    return [dim for dim, (have, want) in enumerate(pairs) if have != want]


def in_space(space: MemorySpace, *values: ir.Value) -> Problems:
    if any(space_of(value) != space for value in values):
        yield f'needs its operand in "{space}"'


def of_element(allowed: Collection[str], value: ir.Value) -> Problems:
    if element_of(value) not in allowed:
        yield f"has no {element_of(value)} form"


def has_form(table: Mapping[str, Collection[str]], name: ir.Attribute, value: ir.Value) -> Problems:
    if name.value not in table:
        yield f"has no function {name}"
    yield from of_element(table[name.value], value)


def same_element(*values: ir.Value) -> Problems:
    if len(set(map(element_of, values))) > 1:
        yield "needs operands of one element type"


def same_shape(*values: ir.Value) -> Problems:
    if len({shape_of(value) for value in values if is_buffer(value)}) > 1:
        yield "needs operands of one shape"


def flat(*values: ir.Value) -> Problems:
    if any(len(shape_of(value)) > 1 for value in values):
        yield "needs one-dimensional operands"


def matrices(*values: ir.Value) -> Problems:
    if any(len(shape_of(value)) != 2 for value in values):
        yield "needs two-dimensional operands"


def in_fractals(*tiles: ir.Value) -> Problems:
    for tile in tiles:
        (rows, columns), width = shape_of(tile), fractal_width(tile)
        is_view = isinstance(tile.type.layout, ir.StridedLayoutAttr)
        if is_view or not tile.type.has_static_shape or rows % FRACTAL or columns % width:
            yield f"needs a whole buffer of {FRACTAL}x{width} fractals, not {tile.type}"


def part_of_tile(part: ir.Value) -> Problems:
    """A whole tile, or a subview of one that starts at a fractal's first column."""
    if getattr(part.owner, "name", None) != "memref.subview":
        yield from in_fractals(part)
        return
    tile, attributes = part.owner.operands[0], part.owner.attributes
    yield from in_fractals(tile)
    if set(attributes["static_strides"]) != {1}:
        yield "needs adjacent rows and columns of its tile"
    _, column = attributes["static_offsets"]
    if not ir.ShapedType.is_dynamic_size(column) and column % fractal_width(tile):
        yield f"needs a part of its tile that starts with a fractal, not at column {column}"


def contiguous_rows(matrix: ir.Value) -> Problems:
    """Huawei's library never looks at the inner stride."""
    if shape_of(matrix)[-1] != 1 and matrix.type.get_strides_and_offset()[0][-1] != 1:
        yield "needs contiguous rows in global memory"


def broadcasts(source: ir.Value, destination: ir.Value) -> Problems:
    shape = shape_of(source)
    if is_buffer(source) and (
        len(shape) != len(shape_of(destination))
        or any(shape[dim] != 1 for dim in broadcast_dims(source, destination))
    ):
        yield "cannot broadcast its operand to its destination"


def along(dim: ir.Attribute, source: ir.Value) -> Problems:
    if not 0 <= dim.value < len(shape_of(source)) <= 2:
        yield "runs along one dimension of a vector or matrix"
