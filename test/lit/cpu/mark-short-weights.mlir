// RUN: npucc-opt %s --mark-short-weights=target=x86-64-v3 | npucc-opt --simplify | FileCheck %s
// RUN: npucc-opt %s --mark-short-weights=target=x86-64-v3,vpdpbusd=1 | FileCheck %s --check-prefix=VNNI

!x = tensor<8x4xui8, [4, 1]>
!w = tensor<4x16xi8, [16, 1]>
!y = tensor<8x16xi32, [16, 1]>

// The second product's weights may have eight bits.
// CHECK: "npu.contract"
// CHECK: "npu.bounded"({{.*}}) {limit = 64 : i64}
// CHECK: "npu.contract"
// CHECK-NOT: npu.bounded
// VNNI: "npu.contract"
// VNNI-NOT: npu.bounded
func.func @products(%x: !x, %w: !w) -> (!y, !y) {
  %short = "npu.map"() ({
    %0 = "npu.read"(%w) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!w) -> i32
    %mask = arith.constant 63 : i32
    %1 = arith.andi %0, %mask : i32
    "npu.yield"(%1) : (i32) -> ()
  }) : () -> !w
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> i32
    %1 = "npu.read"(%short) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> i32
    "npu.yield"(%0, %1) : (i32, i32) -> ()
  }) {reduced = [4]} : () -> !y
  %z = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> i32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> i32
    "npu.yield"(%0, %1) : (i32, i32) -> ()
  }) {reduced = [4]} : () -> !y
  return %y, %z : !y, !y
}
