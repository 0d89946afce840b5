// RUN: npucc-opt %s --assign-layouts | FileCheck %s

// CHECK: math.exp
// CHECK: }) : () -> tensor<4x8xf32, [1, 4]>
func.func @column_major(%x: tensor<4x8xf32, [1, 4]>) -> tensor<4xf32> {
  %e = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32, [1, 4]>) -> f32
    %1 = math.exp %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%e) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [8]} : () -> tensor<4xf32>
  return %s : tensor<4xf32>
}
