// RUN: npucc-opt %s --unroll-windows | FileCheck %s
// RUN: npucc-opt %s --unroll-windows=in_registers=true | FileCheck %s --check-prefix=REGISTERS

// Only the first tap can fall in the padding, so only it is guarded.
// CHECK: "npu.map"
// CHECK-NEXT: "npu.holds"() {value = affine_map<(d0) -> (d0 * 2 - 1)>}
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0) -> (d0 * 2 - 1)>, guards =
// CHECK: arith.select
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0) -> (d0 * 2)>} :
// CHECK-NEXT: arith.maximumf
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0) -> (d0 * 2 + 1)>} :
// CHECK-NOT: "npu.reduce"
func.func @pool(%x: tensor<8xf32>) -> tensor<4xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0 * 2 + d1 - 1)>} : (tensor<8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [3], where = affine_map<(d0, d1) -> (d0 * 2 + d1 - 1)>} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// REGISTERS-LABEL: @pool
// REGISTERS: "npu.map"
// REGISTERS-LABEL: @filter
// REGISTERS: "npu.reduce"
func.func @filter(%x: tensor<10x32xf32>, %w: tensor<3x32xf32>) -> tensor<8x32xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0 + d2, d1)>} : (tensor<10x32xf32>) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<3x32xf32>) -> f32
    %2 = arith.mulf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {combiner = "sum", reduced = [3]} : () -> tensor<8x32xf32>
  return %y : tensor<8x32xf32>
}
