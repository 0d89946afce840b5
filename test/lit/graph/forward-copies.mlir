// RUN: npucc-opt %s --forward-copies | FileCheck %s

// CHECK: %[[SUM:.*]] = "npu.reduce"
// CHECK: -> tensor<4x8xf32, [1, 4]>
// CHECK-NEXT: return %[[SUM]]
func.func @transposed(%x: tensor<4x8x9xf32>) -> tensor<8x4xf32> {
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8x9xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [9]} : () -> tensor<4x8xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%s) {at = affine_map<(d0, d1) -> (d1, d0)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8x4xf32>
  return %y : tensor<8x4xf32>
}
