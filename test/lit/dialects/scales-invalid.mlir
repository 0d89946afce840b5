// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: with scales, must multiply int32 and start from int32
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.scale"(%0) : (f32) -> ()
    "npu.yield"(%0, %0, %0) : (f32, f32, f32) -> ()
  }) {reduced = [8]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: must scale by float32, for a result of float32
func.func @f(%x: tensor<4x8xi8>) -> tensor<4xi32> {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xi8>) -> i32
    "npu.scale"(%0) : (i32) -> ()
    "npu.yield"(%0, %0, %0) : (i32, i32, i32) -> ()
  }) {reduced = [8]} : () -> tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

// CHECK: with scales, cannot leave points out
func.func @f(%x: tensor<4x8xi8>) -> tensor<4xf32> {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xi8>) -> i32
    %half = arith.constant 0.5 : f32
    "npu.scale"(%half) : (f32) -> ()
    "npu.yield"(%0, %0, %0) : (i32, i32, i32) -> ()
  }) {reduced = [8], where = affine_map<(d0, d1) -> (d1 - d0)>} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}
