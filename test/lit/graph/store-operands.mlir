// RUN: npucc-opt %s --store-operands | FileCheck %s

// The rounded operand is stored in its narrow type, over only the axes that it uses.
// CHECK: %[[LEFT:.*]] = "npu.map"
// CHECK-NOT: "npu.narrow"
// CHECK: -> tensor<8x4xf16>
// CHECK-NEXT: "npu.contract"
// CHECK-NEXT: "npu.read"(%[[LEFT]]) {at = affine_map<(d0, d1, d2) -> (d0, d2)>}
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK-NEXT: "npu.yield"
func.func @rounded(%p: tensor<8x4xf32>, %v: tensor<4x16xf16>) -> tensor<8x16xf32> {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%p) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<8x4xf32>) -> f32
    %1 = "npu.narrow"(%0) {to = f16} : (f32) -> f32
    %2 = "npu.read"(%v) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<4x16xf16>) -> f32
    "npu.yield"(%1, %2) : (f32, f32) -> ()
  }) {reduced = [4]} : () -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}
