// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: 'ascend.unary' op needs its operand in "ub"
func.func @global_operand(%x: memref<8xf32, "gm">, %y: memref<8xf32, "ub">) {
  "ascend.unary"(%x, %y) {function = "exp"} : (memref<8xf32, "gm">, memref<8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.unary' op has no function "tanh"
func.func @tanh(%a: memref<8xf32, "ub">, %b: memref<8xf32, "ub">) {
  "ascend.unary"(%a, %b) {function = "tanh"} : (memref<8xf32, "ub">, memref<8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.binary' op has no bf16 form
func.func @bf16_arithmetic(%a: memref<8xbf16, "ub">, %b: memref<8xbf16, "ub">, %c: memref<8xbf16, "ub">) {
  "ascend.binary"(%a, %b, %c) {function = "add"} : (memref<8xbf16, "ub">, memref<8xbf16, "ub">, memref<8xbf16, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.binary' op needs operands of one element type
func.func @mixed_types(%a: memref<8xf32, "ub">, %b: memref<8xi32, "ub">, %c: memref<8xf32, "ub">) {
  "ascend.binary"(%a, %b, %c) {function = "add"} : (memref<8xf32, "ub">, memref<8xi32, "ub">, memref<8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.unary' op needs operands of one shape
func.func @mixed_shapes(%a: memref<8xf32, "ub">, %b: memref<16xf32, "ub">) {
  "ascend.unary"(%a, %b) {function = "exp"} : (memref<8xf32, "ub">, memref<16xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.binary' op cannot broadcast its operand to its destination
func.func @bad_broadcast(%a: memref<4x8xf32, "ub">, %b: memref<2x8xf32, "ub">, %c: memref<4x8xf32, "ub">) {
  "ascend.binary"(%a, %b, %c) {function = "add"} : (memref<4x8xf32, "ub">, memref<2x8xf32, "ub">, memref<4x8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.binary' op takes no scalar operand
func.func @scalar_and(%a: memref<8xi32, "ub">, %b: i32, %c: memref<8xi32, "ub">) {
  "ascend.binary"(%a, %b, %c) {function = "and"} : (memref<8xi32, "ub">, i32, memref<8xi32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.compare' op has no i32 form
func.func @ordered_integers(%a: memref<8xi32, "ub">, %b: memref<8xi32, "ub">, %c: memref<8xi1, "ub">) {
  "ascend.compare"(%a, %b, %c) {function = "lt"} : (memref<8xi32, "ub">, memref<8xi32, "ub">, memref<8xi1, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.select' op needs one-dimensional operands
func.func @matrix_select(%a: memref<2x8xi1, "ub">, %b: f32, %c: f32, %d: memref<2x8xf32, "ub">) {
  "ascend.select"(%a, %b, %c, %d) : (memref<2x8xi1, "ub">, f32, f32, memref<2x8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.cast' op has no "rint" conversion from i8 to f32
func.func @missing_cast(%a: memref<32xi8, "ub">, %b: memref<32xf32, "ub">) {
  "ascend.cast"(%a, %b) {rounding = "rint"} : (memref<32xi8, "ub">, memref<32xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.gather' op has no i64 form
func.func @wide_gather(%a: memref<8xi64, "ub">, %b: memref<8xi32, "ub">, %c: memref<8xi64, "ub">) {
  "ascend.gather"(%a, %b, %c) : (memref<8xi64, "ub">, memref<8xi32, "ub">, memref<8xi64, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.reduce' op runs along one dimension of a vector or matrix
func.func @third_dim(%a: memref<2x8xf32, "ub">, %b: memref<2x1xf32, "ub">) {
  "ascend.reduce"(%a, %b) {function = "sum", dim = 2} : (memref<2x8xf32, "ub">, memref<2x1xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.reduce' op needs a destination whose reduced dimension is one
func.func @unreduced(%a: memref<2x8xf32, "ub">, %b: memref<2x8xf32, "ub">) {
  "ascend.reduce"(%a, %b) {function = "sum", dim = 1} : (memref<2x8xf32, "ub">, memref<2x8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.store' op has no route from "l1" to "gm"
func.func @store_from_l1(%a: memref<8xf32, "l1">, %b: memref<8xf32, "gm">) {
  "ascend.store"(%a, %b) : (memref<8xf32, "l1">, memref<8xf32, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.store' op has no i1 form
func.func @stored_mask(%a: memref<256xi1, "ub">, %b: memref<256xi1, "gm">) {
  "ascend.store"(%a, %b) : (memref<256xi1, "ub">, memref<256xi1, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.double_buffer' op marks the result of a memref.alloc
func.func @doubled_argument(%a: memref<8xf32, "ub">) {
  "ascend.double_buffer"(%a) : (memref<8xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op needs two-dimensional operands
func.func @flat_matmul(%a: memref<256xf32, "l1">, %b: memref<256xf32, "l1">, %c: i1, %d: index, %e: index, %f: index, %g: memref<256xf32, "l0c">) {
  "ascend.matmul"(%a, %b, %c, %d, %e, %f, %g) {transposed = [false, false]} : (memref<256xf32, "l1">, memref<256xf32, "l1">, i1, index, index, index, memref<256xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.bitcast' op converts between f32 and i32
func.func @narrowing_bitcast(%a: memref<8xf32, "ub">) {
  %b = "ascend.bitcast"(%a) : (memref<8xf32, "ub">) -> memref<8xf16, "ub">
  return
}

// -----

// CHECK: 'ascend.transpose' op needs a destination with its source's sides in the other order
func.func @not_turned(%a: memref<16x32xf16, "ub">) {
  "ascend.transpose"(%a, %a) : (memref<16x32xf16, "ub">, memref<16x32xf16, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.transpose' op needs sides that are multiples of 16, and at most 255 blocks long
func.func @too_many_repeats(%a: memref<16x2048xf32, "ub">, %b: memref<2048x16xf32, "ub">) {
  "ascend.transpose"(%a, %b) : (memref<16x2048xf32, "ub">, memref<2048x16xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.sort' op needs whole runs of 32 elements
func.func @ragged_sort(%a: memref<40xf32, "ub">, %b: memref<40xf32, "ub">) {
  "ascend.sort"(%a, %b) : (memref<40xf32, "ub">, memref<40xf32, "ub">) -> ()
  return
}

// -----

// CHECK: 'ascend.barrier' op must be in no loop or branch, and in the scope of no buffer
func.func @buffer_outlives_barrier() {
  %a = memref.alloc() : memref<8xf32, "ub">
  "ascend.barrier"() : () -> ()
  return
}
