"""The simulator stops at what the chip leaves undefined, and times pipes that overlap."""

import numpy as np
import pytest

from npucc.runtime.errors import SimulatorError
from npucc.runtime.plan import CompiledKernel
from npucc.runtime.simulator.executor import SOURCE, SimulatedKernel

GLOBAL, TILE = 'memref<64xf32, "gm">', 'memref<64xf32, "ub">'
LOAD = f'"ascend.load"(%x, %zero, %a) : ({GLOBAL}, index, {TILE}) -> ()'
EXP = f'"ascend.unary"(%a, %b) {{function = "exp"}} : ({TILE}, {TILE}) -> ()'
STORE = f'"ascend.store"(%b, %y) : ({TILE}, {GLOBAL}) -> ()'
BUFFERS = [f"%a = memref.alloc() : {TILE}", f"%b = memref.alloc() : {TILE}"]


def kernel(*lines, cores=1):
    """The given lines come from line 3 on."""
    text = "\n".join(
        [
            f"func.func @entry(%x: {GLOBAL}, %y: {GLOBAL}) {{",
            "%zero = arith.constant 0 : index",
            *lines,
            "return }",
        ]
    )
    properties = {"cores": cores, "messages": [], "size_arguments": []}
    properties |= {"chip": "Ascend910B2", "megahertz": 1800, "core_type": "vector"}
    return SimulatedKernel(CompiledKernel("probe", {SOURCE: text.encode()}, properties))


def view(name, of, space, offset, size=8, stride=1):
    """The line that defines a view, and the view's type."""
    type_ = f'memref<{size}xf32, strided<[{stride}], offset: {offset}>, "{space}">'
    whole = GLOBAL if space == "gm" else TILE
    place = f"offset: [{offset}], sizes: [{size}], strides: [{stride}]"
    return f"{name} = memref.reinterpret_cast {of} to {place} : {whole} to {type_}", type_


def arrays():
    return [np.linspace(-1, 1, 64, dtype=np.float32), np.zeros(64, np.float32)]


def fault_of(*lines, cores=1):
    with pytest.raises(SimulatorError) as raised:
        kernel(*lines, cores=cores).run(arrays(), [])
    return str(raised.value)


def test_a_sound_kernel_runs_and_its_traffic_is_counted():
    x, y = arrays()
    measurement = kernel(*BUFFERS, LOAD, EXP, STORE).measure([x, y], [])
    np.testing.assert_array_equal(y, np.exp(x))
    assert (measurement.bytes_read, measurement.bytes_written) == (256, 256)
    assert [event.pipe for event in measurement.events] == ["load", "vector", "store"]
    assert measurement.estimated


def test_a_buffer_that_is_one_block_too_many_overflows():
    full = '%full = memref.alloc() : memref<49152xf32, "ub">'
    kernel(full).run(arrays(), [])
    message = fault_of(full, '%more = memref.alloc() : memref<1xf32, "ub">')
    assert "kernel probe, 'memref.alloc' on line 4: buffer overflow" in message


def test_the_second_copy_of_a_double_buffer_counts():
    type_ = 'memref<30000xf32, "ub">'
    lines = f"%a = memref.alloc() : {type_}", f'"ascend.double_buffer"(%a) : ({type_}) -> ()'
    assert "'ascend.double_buffer' on line 4: buffer overflow" in fault_of(*lines)


def test_the_temporary_that_the_vendor_adds_counts():
    source, total = 'memref<2x12000xf32, "ub">', 'memref<1x12000xf32, "ub">'
    lines = [
        f"%a = memref.alloc() : {source}",
        f"%b = memref.alloc() : {total}",
        f'"ascend.reduce"(%a, %b) {{function = "sum", dim = 0}} : ({source}, {total}) -> ()',
    ]
    message = fault_of(*lines)
    assert "'ascend.reduce' on line 5: buffer overflow" in message


@pytest.mark.parametrize(("offset", "stride"), [(3, 1), (0, 2)])
def test_a_vector_operand_off_its_block_is_misaligned(offset, stride):
    line, type_ = view("%v", "%a", "ub", offset, stride=stride)
    exp = f'"ascend.unary"(%v, %v) {{function = "exp"}} : ({type_}, {type_}) -> ()'
    message = fault_of(*BUFFERS, LOAD, line, exp)
    assert "kernel probe, 'ascend.unary' on line 7, core 0: misaligned" in message


@pytest.mark.parametrize(("far", "near"), [(60, 0), (0, 64)])
def test_a_dma_past_either_buffer_is_out_of_bounds(far, near):
    (source, far_type), (place, near_type) = (
        view("%s", "%x", "gm", far),
        view("%d", "%a", "ub", near),
    )
    load = f'"ascend.load"(%s, %zero, %d) : ({far_type}, index, {near_type}) -> ()'
    message = fault_of(*BUFFERS, source, place, load)
    assert "kernel probe, 'ascend.load' on line 7, core 0: out of bounds" in message


@pytest.mark.parametrize("value", [0.0, 1e-40, np.inf, np.nan])
def test_a_sort_takes_only_normal_floats(value):
    sort = kernel(*BUFFERS, LOAD, f'"ascend.sort"(%a, %b) : ({TILE}, {TILE}) -> ()', STORE)
    x, y = arrays()
    sort.run([x, y], [])
    np.testing.assert_array_equal(y, x[::-1])
    x[5] = value
    with pytest.raises(SimulatorError, match="unspecified order"):
        sort.run([x, y], [])


def test_a_gather_past_its_source_is_out_of_bounds():
    places = 'memref<64xi32, "ub">'
    message = fault_of(
        *BUFFERS,
        LOAD,
        f"%two = arith.constant 2 : index  %at = memref.alloc() : {places}",
        f'"ascend.arange"(%zero, %two, %at) : (index, index, {places}) -> ()',
        f'"ascend.gather"(%a, %at, %b) : ({TILE}, {places}, {TILE}) -> ()',
    )
    assert "'ascend.gather' on line 8, core 0: out of bounds" in message


def test_storing_what_was_computed_from_uninitialized_scratchpad_stops():
    message = fault_of(*BUFFERS, EXP, STORE)
    assert "kernel probe, 'ascend.store' on line 6, core 0: read of uninitialized" in message


def test_the_scalar_unit_cannot_read_uninitialized_scratchpad():
    message = fault_of(*BUFFERS, f"%e = memref.load %a[%zero] : {TILE}")
    assert "'memref.load' on line 5, core 0: read of uninitialized" in message


def test_a_core_does_not_inherit_the_scratchpad_of_the_one_before():
    first = [
        '%id = "ascend.core_id"() : () -> i64  %core = arith.index_cast %id : i64 to index',
        f"%first = arith.cmpi eq, %core, %zero : index  scf.if %first {{ {LOAD} }}",
    ]
    message = fault_of(*BUFFERS, *first, f"%e = memref.load %a[%zero] : {TILE}", cores=2)
    assert "core 1: read of uninitialized" in message


def test_two_cores_writing_one_byte_is_a_race():
    message = fault_of(*BUFFERS, LOAD, EXP, STORE, cores=2)
    assert "'ascend.store' on line 7, core 1: race: it writes a byte that core 0 wrote" in message


def product(k=4, n=4, stored=4):
    """Loads 4x4 of x into a tile, multiplies that by itself, and stores some columns."""
    tile, total = 'memref<16x16xf32, "l1">', 'memref<16x16xf32, "l0c">'
    source, corner, result = (
        f'memref<4x{columns}xf32, strided<[16, 1]>, "{space}">'
        for columns, space in [(4, "gm"), (stored, "l0c"), (stored, "gm")]
    )
    cast = "memref.reinterpret_cast {} to offset: [0], sizes: [4, {}], strides: [16, 1] : {} to {}"
    return [
        f"%a = memref.alloc() : {tile}  %c = memref.alloc() : {total}  %t = arith.constant true",
        *(f"%{name} = arith.constant {size} : index" for name, size in zip("mkn", (4, k, n))),
        "%from = " + cast.format("%x", 4, GLOBAL, source),
        f"%part = memref.subview %c[0, 0] [4, {stored}] [1, 1] : {total} to {corner}",
        "%to = " + cast.format("%y", stored, GLOBAL, result),
        f'"ascend.load_matrix"(%from, %a) : ({source}, {tile}) -> ()',
        '"ascend.matmul"(%a, %a, %t, %m, %k, %n, %c) {transposed = [false, true]}',
        f": ({tile}, {tile}, i1, index, index, index, {total}) -> ()",
        f'"ascend.fixpipe"(%part, %to) : ({corner}, {result}) -> ()',
    ]


def test_the_cube_may_compute_undefined_columns_that_are_never_stored():
    x, y = arrays()
    kernel(*product(n=16)).run([x, y], [])
    x, y = (each.reshape(4, 16)[:, :4] for each in (x, y))
    np.testing.assert_allclose(y, x @ x.T, rtol=1e-6)


@pytest.mark.parametrize("sizes", [{"n": 16, "stored": 5}, {"k": 9}], ids=str)
def test_storing_a_product_of_undefined_elements_stops(sizes):
    assert "'ascend.fixpipe' on line 13, core 0: read of uninit" in fault_of(*product(**sizes))


def test_an_op_that_the_chip_lacks_is_refused():
    message = fault_of("%one = arith.constant 1.0 : f32", "%t = math.tanh %one : f32")
    assert "'math.tanh' on line 4: the chip has no such instruction" in message


def test_double_buffering_lets_the_pipes_overlap():
    """But stores to one argument wait for each other, which is all that such small ones do."""

    def microseconds(marked, *body):
        marks = [f'"ascend.double_buffer"({name}) : ({TILE}) -> ()' for name in marked]
        bounds = "%one = arith.constant 1 : index  %turns = arith.constant 50 : index"
        loop = [bounds, "scf.for %i = %zero to %turns step %one {"]
        lines = [*loop, *BUFFERS, *marks, *body, "}"]
        return kernel(*lines).measure(arrays(), []).microseconds

    single, both = microseconds([], LOAD, EXP), ["%a", "%b"]
    assert microseconds(both, LOAD, EXP) < 0.6 * single < microseconds(both, LOAD, EXP, STORE)
