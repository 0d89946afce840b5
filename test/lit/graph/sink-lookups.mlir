// RUN: npucc-opt %s --sink-lookups | FileCheck %s

!q = tensor<1000x8xi8, [8, 1]>
!s = tensor<1000xf32, [1]>
!i = tensor<4xi32, [1]>
!t = tensor<1000x8xf32>
!y = tensor<4x8xf32, [8, 1]>

// CHECK: "npu.map"
// CHECK: %[[ROW:.*]] = "npu.read"(%arg2)
// CHECK: "npu.read"(%arg0, %[[ROW]])
// CHECK: "npu.read"(%arg1, %[[ROW]])
// CHECK: arith.mulf
// CHECK-NOT: "npu.map"
func.func @embedding(%q: !q, %s: !s, %i: !i) -> !y {
  %t = "npu.map"() ({
    %0 = "npu.read"(%q) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!q) -> i32
    %1 = arith.sitofp %0 : i32 to f32
    %2 = "npu.read"(%s) {at = affine_map<(d0, d1) -> (d0)>} : (!s) -> f32
    %3 = arith.mulf %1, %2 : f32
    "npu.yield"(%3) : (f32) -> ()
  }) : () -> !t
  %y = "npu.map"() ({
    %0 = "npu.read"(%i) {at = affine_map<(d0, d1) -> (d0)>} : (!i) -> i32
    %1 = "npu.read"(%t, %0) {at = affine_map<(d0, d1) -> (0, d1)>, lookups = array<i64: 0>} : (!t, i32) -> f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !y
  return %y : !y
}

// CHECK-LABEL: @one_of_each_row
// CHECK: "npu.read"(%arg0, {{.*}}lookups = [1]
// CHECK: math.exp
// CHECK-NOT: "npu.map"
func.func @one_of_each_row(%x: tensor<4x100xf32>, %at: tensor<4xi32>) -> tensor<4xf32> {
  %t = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<4x100xf32>) -> f32
    %e = math.exp %a : f32
    "npu.yield"(%e) : (f32) -> ()
  }) : () -> tensor<4x100xf32>
  %y = "npu.map"() ({
    %place = "npu.read"(%at) : (tensor<4xi32>) -> i32
    %a = "npu.read"(%t, %place) {at = affine_map<(d0) -> (d0, 0)>, lookups = [1]} : (tensor<4x100xf32>, i32) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}
