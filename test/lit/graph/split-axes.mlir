// RUN: npucc-opt %s --split-axes | FileCheck %s

// CHECK-LABEL: func.func @groups
// CHECK: "npu.map"
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1) -> (d0 * 8 + d1)>}
// CHECK-NEXT: "npu.read"(%0) :
// CHECK: -> tensor<4x8xf32>
func.func @groups(%x: tensor<32xf32>) -> tensor<32xf32> {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0 * 8 + d1)>} : (tensor<32xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [8]} : () -> tensor<4xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<32xf32>) -> f32
    %1 = "npu.read"(%m) {at = affine_map<(d0) -> (d0 floordiv 8)>} : (tensor<4xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// A split reaches the end of a chain, however long.
// CHECK-LABEL: func.func @chain
// CHECK-NOT: floordiv
// CHECK: return %{{.*}} : tensor<4x8xf32
func.func @chain(%m: tensor<4xf32>) -> tensor<32xf32> {
  %y0 = "npu.map"() ({
    %0 = "npu.read"(%m) {at = affine_map<(d0) -> (d0 floordiv 8)>} : (tensor<4xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<32xf32>
  %y1 = "npu.map"() ({
    %0 = "npu.read"(%y0) : (tensor<32xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<32xf32>
  %y2 = "npu.map"() ({
    %0 = "npu.read"(%y1) : (tensor<32xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<32xf32>
  %y3 = "npu.map"() ({
    %0 = "npu.read"(%y2) : (tensor<32xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<32xf32>
  %y4 = "npu.map"() ({
    %0 = "npu.read"(%y3) : (tensor<32xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<32xf32>
  return %y4 : tensor<32xf32>
}
