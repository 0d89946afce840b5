// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// What Huawei's library for the cube cannot do, or silently gets wrong.

// CHECK: 'ascend.matmul' op may overrun L0B unless n is all 256 columns of its transposed tile
func.func @ragged_transposed_tile(%a: memref<128x128xf16, "l1">, %b: memref<256x128xf16, "l1">, %first: i1, %size: index, %c: memref<128x256xf32, "l0c">) {
  %n = arith.constant 144 : index
  "ascend.matmul"(%a, %b, %first, %size, %size, %n, %c) {transposed = [false, true]} : (memref<128x128xf16, "l1">, memref<256x128xf16, "l1">, i1, index, index, index, memref<128x256xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op may overrun L0B unless n is all 256 columns of its transposed tile
func.func @unknown_columns(%a: memref<128x64xf32, "l1">, %b: memref<256x64xf32, "l1">, %first: i1, %size: index, %c: memref<128x256xf32, "l0c">) {
  "ascend.matmul"(%a, %b, %first, %size, %size, %size, %c) {transposed = [false, true]} : (memref<128x64xf32, "l1">, memref<256x64xf32, "l1">, i1, index, index, index, memref<128x256xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op overflows L0 with 1040 rows or columns in a tile
func.func @tile_wider_than_l0(%a: memref<16x16xf32, "l1">, %b: memref<16x1040xf32, "l1">, %first: i1, %size: index, %c: memref<16x1040xf32, "l0c">) {
  "ascend.matmul"(%a, %b, %first, %size, %size, %size, %c) {transposed = [false, false]} : (memref<16x16xf32, "l1">, memref<16x1040xf32, "l1">, i1, index, index, index, memref<16x1040xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op needs no more rows in its accumulator than in its left tile
func.func @tall_accumulator(%a: memref<16x16xf16, "l1">, %b: memref<16x16xf16, "l1">, %first: i1, %size: index, %c: memref<32x16xf32, "l0c">) {
  "ascend.matmul"(%a, %b, %first, %size, %size, %size, %c) {transposed = [false, true]} : (memref<16x16xf16, "l1">, memref<16x16xf16, "l1">, i1, index, index, index, memref<32x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op needs a whole buffer of 16x16 fractals
func.func @part_of_a_fractal(%a: memref<16x24xf16, "l1">, %b: memref<16x32xf16, "l1">, %first: i1, %size: index, %c: memref<16x16xf32, "l0c">) {
  "ascend.matmul"(%a, %b, %first, %size, %size, %size, %c) {transposed = [false, true]} : (memref<16x24xf16, "l1">, memref<16x32xf16, "l1">, i1, index, index, index, memref<16x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op needs a whole buffer of 16x8 fractals
func.func @view_of_l1(%a: memref<16x16xf32, "gm">, %b: memref<16x16xf32, strided<[16, 1], offset: 256>, "l1">) {
  "ascend.load_matrix"(%a, %b) : (memref<16x16xf32, "gm">, memref<16x16xf32, strided<[16, 1], offset: 256>, "l1">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op needs contiguous rows in global memory
func.func @strided_columns(%a: memref<16x16xf16, strided<[64, 2]>, "gm">, %b: memref<16x16xf16, "l1">) {
  "ascend.load_matrix"(%a, %b) : (memref<16x16xf16, strided<[64, 2]>, "gm">, memref<16x16xf16, "l1">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op has no i64 form
func.func @wide_matrix(%a: memref<16x16xi64, "gm">, %b: memref<16x16xi64, "l1">) {
  "ascend.load_matrix"(%a, %b) : (memref<16x16xi64, "gm">, memref<16x16xi64, "l1">) -> ()
  return
}

// -----

// CHECK: 'ascend.fixpipe' op needs contiguous rows in global memory
func.func @unknown_inner_stride(%a: memref<16x16xf32, "l0c">, %b: memref<16x16xf32, strided<[?, ?]>, "gm">) {
  "ascend.fixpipe"(%a, %b) : (memref<16x16xf32, "l0c">, memref<16x16xf32, strided<[?, ?]>, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.fixpipe' op needs two-dimensional operands
func.func @flat_result(%a: memref<256xf32, "l0c">, %b: memref<256xf32, "gm">) {
  "ascend.fixpipe"(%a, %b) : (memref<256xf32, "l0c">, memref<256xf32, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op cannot transpose with a bias
func.func @f(%a: memref<16x16xf16, "l1">, %b: memref<16x16xf16, "l1">, %bias: memref<1x16xf32, "l1">, %c: memref<16x16xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %bias, %c) {transposed = [false, true]} : (memref<16x16xf16, "l1">, memref<16x16xf16, "l1">, i1, index, index, index, memref<1x16xf32, "l1">, memref<16x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op cannot transpose with a bias
func.func @f(%a: memref<16x16xf16, "l1">, %b: memref<16x16xf16, "l1">, %bias: memref<1x16xf32, "l1">, %c: memref<16x16xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %bias, %c) {transposed = [true, false]} : (memref<16x16xf16, "l1">, memref<16x16xf16, "l1">, i1, index, index, index, memref<1x16xf32, "l1">, memref<16x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op takes no bf16 bias for f32 sums
func.func @f(%a: memref<16x16xf16, "l1">, %b: memref<16x16xf16, "l1">, %bias: memref<1x16xbf16, "l1">, %c: memref<16x16xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %bias, %c) {transposed = [false, false]} : (memref<16x16xf16, "l1">, memref<16x16xf16, "l1">, i1, index, index, index, memref<1x16xbf16, "l1">, memref<16x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op needs a whole buffer of 1x16 for its bias
func.func @f(%a: memref<16x16xf16, "l1">, %b: memref<16x16xf16, "l1">, %bias: memref<1x32xf32, "l1">, %c: memref<16x16xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %bias, %c) {transposed = [false, false]} : (memref<16x16xf16, "l1">, memref<16x16xf16, "l1">, i1, index, index, index, memref<1x32xf32, "l1">, memref<16x16xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op overflows the bias table with more than 256 columns
func.func @f(%a: memref<16x16xf16, "l1">, %b: memref<16x272xf16, "l1">, %bias: memref<1x272xf32, "l1">, %c: memref<16x272xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %bias, %c) {transposed = [false, false]} : (memref<16x16xf16, "l1">, memref<16x272xf16, "l1">, i1, index, index, index, memref<1x272xf32, "l1">, memref<16x272xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op has no f32 form
func.func @f(%a: memref<32x32xi8, "l1">, %b: memref<32x32xi8, "l1">, %c: memref<32x32xf32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %c) {transposed = [false, false]} : (memref<32x32xi8, "l1">, memref<32x32xi8, "l1">, i1, index, index, index, memref<32x32xf32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.matmul' op needs 32x32 squares of i8 where the depth runs down a tile
func.func @f(%a: memref<16x32xi8, "l1">, %b: memref<16x32xi8, "l1">, %c: memref<16x32xi32, "l0c">, %first: i1, %n: index) {
  "ascend.matmul"(%a, %b, %first, %n, %n, %n, %c) {transposed = [false, false]} : (memref<16x32xi8, "l1">, memref<16x32xi8, "l1">, i1, index, index, index, memref<16x32xi32, "l0c">) -> ()
  return
}

// -----

// CHECK: 'ascend.fixpipe' op has no conversion from i32 to i8
func.func @f(%a: memref<16x16xi32, "l0c">, %b: memref<16x16xi8, "gm">) {
  "ascend.fixpipe"(%a, %b) : (memref<16x16xi32, "l0c">, memref<16x16xi8, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op loads a bias as one row, into a multiple of 16 columns
func.func @f(%a: memref<2x16xf32, "gm">, %b: memref<1x16xf32, "l1">) {
  "ascend.load_matrix"(%a, %b) : (memref<2x16xf32, "gm">, memref<1x16xf32, "l1">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op needs a part of its tile that starts with a fractal, not at column 8
func.func @f(%a: memref<16x16xf16, "gm">, %b: memref<32x64xf16, "l1">) {
  %part = memref.subview %b[0, 8] [16, 16] [1, 1] : memref<32x64xf16, "l1"> to memref<16x16xf16, strided<[64, 1], offset: 8>, "l1">
  "ascend.load_matrix"(%a, %part) : (memref<16x16xf16, "gm">, memref<16x16xf16, strided<[64, 1], offset: 8>, "l1">) -> ()
  return
}

// -----

// CHECK: 'ascend.load_matrix' op needs adjacent rows and columns of its tile
func.func @f(%a: memref<16x16xf16, "gm">, %b: memref<32x64xf16, "l1">) {
  %part = memref.subview %b[0, 0] [16, 16] [2, 1] : memref<32x64xf16, "l1"> to memref<16x16xf16, strided<[128, 1]>, "l1">
  "ascend.load_matrix"(%a, %part) : (memref<16x16xf16, "gm">, memref<16x16xf16, strided<[128, 1]>, "l1">) -> ()
  return
}
