// RUN: npucc-opt %s --merge-axes | FileCheck %s

// The scale keeps the first axis apart.
// CHECK: func.func @scaled(%arg0: tensor<8x49xf32
// CHECK-SAME: attributes {npu.shared = 2 : i64}
func.func @scaled(%x: tensor<8x7x7xf32>, %s: tensor<8xf32>) -> tensor<8x7x7xf32> attributes {npu.shared = 3} {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<8x7x7xf32>) -> f32
    %1 = "npu.read"(%s) : (tensor<8xf32>) -> f32
    %2 = arith.mulf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<8x7x7xf32>
  return %y : tensor<8x7x7xf32>
}
