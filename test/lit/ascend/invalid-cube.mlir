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
