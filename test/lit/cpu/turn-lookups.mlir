// RUN: npucc-opt %s --turn-lookups=target=x86-64-v3 | FileCheck %s

// CHECK-LABEL: @columns
// CHECK: () -> tensor<64x50xf32, [1, 64]>
// CHECK: lookups
// CHECK: () -> tensor<64x90xf32, [1, 64]>
// CHECK: "npu.map"
func.func @columns(%x: tensor<64x50xf32>, %at: tensor<90xi32>) -> tensor<64x90xf32> {
  %y = "npu.map"() ({
    %place = "npu.read"(%at) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<90xi32>) -> i32
    %a = "npu.read"(%x, %place) {at = affine_map<(d0, d1) -> (d0, 0)>, lookups = [1]} : (tensor<64x50xf32>, i32) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) : () -> tensor<64x90xf32>
  return %y : tensor<64x90xf32>
}

// Whole rows are vectors already.
// CHECK-LABEL: @rows
// CHECK: "npu.map"
// CHECK-NOT: "npu.map"
func.func @rows(%x: tensor<50x64xf32>, %at: tensor<90xi32>) -> tensor<90x64xf32> {
  %y = "npu.map"() ({
    %place = "npu.read"(%at) {at = affine_map<(d0, d1) -> (d0)>} : (tensor<90xi32>) -> i32
    %a = "npu.read"(%x, %place) {at = affine_map<(d0, d1) -> (0, d1)>, lookups = [0]} : (tensor<50x64xf32>, i32) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) : () -> tensor<90x64xf32>
  return %y : tensor<90x64xf32>
}
