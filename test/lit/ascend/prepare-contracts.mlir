// RUN: npucc-opt %s --prepare-contracts=target=ascend910b | FileCheck %s

// The input becomes channels-last, and is read at a shift for each tap. The weights follow suit.
// CHECK-LABEL: func.func @convolution
// CHECK: %[[IMAGE:.*]] = "npu.map"
// CHECK: -> tensor<32x4xf32
// CHECK: %[[FILTERS:.*]] = "npu.map"
// CHECK: -> tensor<8x3x4xf32
// CHECK: "npu.contract"
// CHECK-NEXT: "npu.read"(%[[IMAGE]]) {{.*}}d1 + d3, d2
// CHECK-NEXT: "npu.read"(%[[FILTERS]])
func.func @convolution(%x: tensor<4x32xf32>, %w: tensor<8x4x3xf32>) -> tensor<8x30xf32> {
  %y = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2, d3) -> (d2, d1 + d3)>} : (tensor<4x32xf32>) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2, d3) -> (d0, d2, d3)>} : (tensor<8x4x3xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [4, 3]} : () -> tensor<8x30xf32>
  return %y : tensor<8x30xf32>
}

// CHECK-LABEL: func.func @matrix_times_vector
// CHECK: "npu.reduce"
// CHECK: arith.mulf
func.func @matrix_times_vector(%x: tensor<64x64xf32>, %v: tensor<64xf32>) -> tensor<64xf32> {
  %y = "npu.contract"() ({
    %a = "npu.read"(%x) : (tensor<64x64xf32>) -> f32
    %b = "npu.read"(%v) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<64xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [64]} : () -> tensor<64xf32>
  return %y : tensor<64xf32>
}
