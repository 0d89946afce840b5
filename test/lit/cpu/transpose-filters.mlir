// RUN: npucc-opt %s --transpose-filters | FileCheck %s

!x = tensor<64x32xf32, [32, 1]>
!w = tensor<32x9xf32, [9, 1]>
!y = tensor<56x32xf32, [32, 1]>

// CHECK: %[[TURNED:.*]] = "npu.map"
// CHECK: -> tensor<32x9xf32, [1, 32]>
// CHECK: "npu.read"(%arg0)
// CHECK-NEXT: "npu.read"(%[[TURNED]])
func.func @depthwise(%x: !x, %w: !w) -> !y {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0 + d2, d1)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    %2 = arith.mulf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {combiner = "sum", reduced = [9]} : () -> !y
  return %y : !y
}
