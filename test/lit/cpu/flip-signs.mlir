// RUN: npucc-opt %s --flip-signs=target=x86-64-v4,vpdpbusd=1 | FileCheck %s
// RUN: npucc-opt %s --flip-signs=target=x86-64-v4 | FileCheck %s --check-prefix=KEPT
// RUN: npucc-opt %s --flip-signs=target=armv8-a,sdot=1 | FileCheck %s --check-prefix=KEPT

!x = tensor<8x4xi8, [4, 1]>
!w = tensor<4x16xi8, [16, 1]>
!y = tensor<8x16xi32, [16, 1]>

// CHECK: %[[SUMS:.*]] = "npu.reduce"
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK: %[[UNSIGNED:.*]] = "npu.map"
// CHECK: arith.constant 128
// CHECK: -> tensor<8x4xui8
// CHECK: "npu.contract"
// CHECK-NEXT: "npu.read"(%[[UNSIGNED]])
// CHECK: "npu.read"(%[[SUMS]])
// CHECK: arith.subi
// KEPT-NOT: "npu.map"
// KEPT: "npu.contract"
func.func @product(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> i32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> i32
    "npu.yield"(%0, %1) : (i32, i32) -> ()
  }) {reduced = [4]} : () -> !y
  return %y : !y
}
