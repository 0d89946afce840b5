// RUN: npucc-opt %s --factor-scales=target=x86-64-v4,vpdpbusd=1 | FileCheck %s
// RUN: npucc-opt %s --factor-scales=target=ascend910b | FileCheck %s --check-prefix=SIGNED

!a = tensor<8x64xui8, [64, 1]>
!b = tensor<64x16xi8, [16, 1]>
!t = tensor<16xf32, [1]>
!x = tensor<8x64xf32>
!w = tensor<64x16xf32>
!y = tensor<8x16xf32, [16, 1]>

// CHECK: %[[SUMS:.*]] = "npu.contract"
// CHECK-NEXT: "npu.read"(%arg0)
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK: -> tensor<8x16xi32
// CHECK: "npu.reduce"
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK: "npu.read"(%[[SUMS]])
// CHECK: arith.subi
// CHECK: arith.sitofp
// CHECK: arith.mulf
// SIGNED: %[[MOVED:.*]] = "npu.map"
// SIGNED: arith.constant -128
// SIGNED: -> tensor<8x64xi8>
// SIGNED: "npu.contract"
// SIGNED-NEXT: "npu.read"(%[[MOVED]])
func.func @product(%a: !a, %b: !b, %t: !t) -> !y {
  %x = "npu.map"() ({
    %0 = "npu.read"(%a) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!a) -> i32
    %1 = arith.sitofp %0 : i32 to f32
    %zero = arith.constant 3.0 : f32
    %2 = arith.subf %1, %zero : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> !x
  %w = "npu.map"() ({
    %0 = "npu.read"(%b) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!b) -> i32
    %1 = arith.sitofp %0 : i32 to f32
    %scale = "npu.read"(%t) {at = affine_map<(d0, d1) -> (d1)>} : (!t) -> f32
    %2 = arith.mulf %1, %scale : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> !w
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [64]} : () -> !y
  return %y : !y
}
