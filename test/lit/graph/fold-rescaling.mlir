// RUN: npucc-opt %s --fold-rescaling | FileCheck %s

!x = tensor<32x4xui8, [4, 1]>
!w = tensor<4x16xi8, [16, 1]>
!v = tensor<16xf32, [1]>
!s = tensor<32x16xi32, [16, 1]>
!y = tensor<32x16xui8, [16, 1]>

// CHECK: "npu.contract"
// CHECK: "npu.map"
// CHECK: arith.mulf
// CHECK: -> tensor<16xf32
// CHECK: "npu.map"
// CHECK: arith.mulf
// CHECK: -> tensor<16xf32
// CHECK: arith.sitofp
// CHECK-NOT: arith.mulf
// CHECK: math.fma
// CHECK-NOT: arith.mulf
// CHECK: math.roundeven
func.func @requantize(%x: !x, %w: !w, %a: !v, %b: !v, %c: !v) -> !y {
  %s = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> i32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> i32
    "npu.yield"(%0, %1) : (i32, i32) -> ()
  }) {reduced = [4]} : () -> !s
  %y = "npu.map"() ({
    %sum = "npu.read"(%s) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!s) -> i32
    %scale = "npu.read"(%a) {at = affine_map<(d0, d1) -> (d1)>} : (!v) -> f32
    %bias = "npu.read"(%b) {at = affine_map<(d0, d1) -> (d1)>} : (!v) -> f32
    %next = "npu.read"(%c) {at = affine_map<(d0, d1) -> (d1)>} : (!v) -> f32
    %0 = arith.sitofp %sum : i32 to f32
    %1 = arith.mulf %0, %scale : f32
    %2 = arith.addf %1, %bias : f32
    %3 = arith.mulf %2, %next : f32
    %4 = math.roundeven %3 : f32
    %5 = arith.fptosi %4 : f32 to i32
    "npu.yield"(%5) : (i32) -> ()
  }) : () -> !y
  return %y : !y
}
