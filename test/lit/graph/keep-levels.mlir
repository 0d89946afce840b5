// RUN: npucc-opt %s --split-input-file --keep-levels="target=x86-64-v3 weights=2,3" | FileCheck %s
// RUN: npucc-opt %s --split-input-file --keep-levels="target=ascend910b weights=2,3" | FileCheck %s --check-prefix=FLOATS

!a = tensor<8x64xi8, [64, 1]>
!s = tensor<8x2xf32, [2, 1]>
!b = tensor<16x64xui8, [64, 1]>
!t = tensor<16x2xf32, [2, 1]>
!x = tensor<8x64xf32>
!w = tensor<16x64xf32>
!y = tensor<8x16xf32, [16, 1]>

// The weight's zero point of 8 starts each group from the activations' sum times -8.
// CHECK-LABEL: @both
// CHECK: %[[STARTS:.*]] = "npu.reduce"
// CHECK: -> tensor<8x2xi32>
// CHECK: "npu.contract"
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1, d2, d3) -> (d0, d2 * 32 + d3)>}
// CHECK: arith.andi
// CHECK: "npu.read"(%[[STARTS]])
// CHECK: "npu.scale"
// CHECK: reduced = [2, 32]
// FLOATS-LABEL: @both
// FLOATS: arith.ori
// FLOATS: -> tensor<16x32xui8
// FLOATS: arith.shrsi
// FLOATS: along = [1, 3]
// FLOATS: along = [1]
// FLOATS-NOT: "npu.scale"
func.func @both(%a: !a, %s: !s, %b: !b, %t: !t) -> !y {
  %x = "npu.map"() ({
    %0 = "npu.read"(%a) : (!a) -> i32
    %1 = arith.sitofp %0 : i32 to f32
    %scale = "npu.read"(%s) {at = affine_map<(d0, d1) -> (d0, d1 floordiv 32)>} : (!s) -> f32
    %2 = arith.mulf %1, %scale : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> !x
  %w = "npu.map"() ({
    %0 = "npu.read"(%b) : (!b) -> i32
    %mask = arith.constant 15 : i32
    %1 = arith.andi %0, %mask : i32
    %2 = arith.sitofp %1 : i32 to f32
    %zero = arith.constant 8.0 : f32
    %3 = arith.subf %2, %zero : f32
    %scale = "npu.read"(%t) {at = affine_map<(d0, d1) -> (d0, d1 floordiv 32)>} : (!t) -> f32
    %4 = arith.mulf %3, %scale : f32
    "npu.yield"(%4) : (f32) -> ()
  }) : () -> !w
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [64]} : () -> !y
  return %y : !y
}

// -----

!x = tensor<8x64xf32, [64, 1]>
!b = tensor<16x64xi8, [64, 1]>
!t = tensor<16xf32, [1]>
!w = tensor<16x64xf32>
!y = tensor<8x16xf32, [16, 1]>

// CHECK-LABEL: @weights_alone
// CHECK-NOT: "npu.map"
// CHECK: "npu.contract"
// CHECK: "npu.read"(%arg2)
// CHECK-NEXT: arith.sitofp
// FLOATS-LABEL: @weights_alone
// FLOATS: "npu.map"
func.func @weights_alone(%x: !x, %unused: !x, %b: !b, %t: !t) -> !y {
  %w = "npu.map"() ({
    %0 = "npu.read"(%b) : (!b) -> i32
    %1 = arith.sitofp %0 : i32 to f32
    %scale = "npu.read"(%t) {at = affine_map<(d0, d1) -> (d0)>} : (!t) -> f32
    %2 = arith.mulf %1, %scale : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> !w
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [64]} : () -> !y
  return %y : !y
}
