// RUN: npucc-opt %s --spread-operands | FileCheck %s

// CHECK-LABEL: func.func @short_rows
// CHECK: %[[SPREAD:.*]] = "npu.map"
// CHECK: -> tensor<8x4xf32
// CHECK: "npu.read"(%[[SPREAD]]) {{.*}} -> (d1, d2)
func.func @short_rows(%x: tensor<64x8x4xf32>, %mean: tensor<8xf32>) -> tensor<64x8x4xf32> {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<64x8x4xf32>) -> f32
    %m = "npu.read"(%mean) {at = affine_map<(d0, d1, d2) -> (d1)>} : (tensor<8xf32>) -> f32
    %b = arith.subf %a, %m : f32
    "npu.yield"(%b) : (f32) -> ()
  }) : () -> tensor<64x8x4xf32>
  return %y : tensor<64x8x4xf32>
}

// A copy would be as large as the result.
// CHECK-LABEL: func.func @no_reuse
// CHECK: "npu.map"
// CHECK-NOT: "npu.map"
func.func @no_reuse(%x: tensor<64x8x4xf32>, %mean: tensor<64x8xf32>) -> tensor<64x8x4xf32> {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<64x8x4xf32>) -> f32
    %m = "npu.read"(%mean) {at = affine_map<(d0, d1, d2) -> (d0, d1)>} : (tensor<64x8xf32>) -> f32
    %b = arith.subf %a, %m : f32
    "npu.yield"(%b) : (f32) -> ()
  }) : () -> tensor<64x8x4xf32>
  return %y : tensor<64x8x4xf32>
}
