// RUN: npucc-opt %s --schedule=target=x86-64-v4,cores=2 | FileCheck %s

// Two cores that each updated half of a row would pass its cache line back and forth.
// CHECK-LABEL: func.func @narrow_rows
// CHECK: tiles = [16, 0, 0]
func.func @narrow_rows(%at: tensor<40000xi32>, %rows: tensor<100000x16xf32>) -> tensor<16x4096xf32, [1, 16]> attributes {npu.shared = 1} {
  %sums = "npu.scatter"() ({
    %zero = arith.constant 0.0 : f32
    %0 = "npu.read"(%at) {at = affine_map<(d0, d1, d2) -> (d2)>} : (tensor<40000xi32>) -> i32
    %1 = "npu.read"(%rows, %0) {at = affine_map<(d0) -> (0, d0)>, lookups = [0]} : (tensor<100000x16xf32>, i32) -> f32
    "npu.position"(%0) : (i32) -> ()
    "npu.yield"(%zero, %1) : (f32, f32) -> ()
  }) {along = [1], combiner = "sum", reduced = [40000]} : () -> tensor<16x4096xf32, [1, 16]>
  return %sums : tensor<16x4096xf32, [1, 16]>
}
