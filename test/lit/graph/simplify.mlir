// RUN: npucc-opt %s --simplify | FileCheck %s

// The twin sums become one, the unit axes go, and a reduction over one point is a map.
// CHECK-LABEL: func.func @twins
// CHECK: %[[SUM:.*]] = "npu.reduce"
// CHECK: -> tensor<4xf32>
// CHECK-NOT: "npu.reduce"
// CHECK: "npu.map"
// CHECK-NEXT: %[[A:.*]] = "npu.read"(%[[SUM]])
// CHECK-NEXT: arith.mulf %[[A]], %[[A]]
func.func @twins(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %a = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [8]} : () -> tensor<4x1xf32>
  %b = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [8]} : () -> tensor<4x1xf32>
  %c = "npu.reduce"() ({
    %0 = "npu.read"(%a) {at = affine_map<(d0, d1) -> (d0, 0)>} : (tensor<4x1xf32>) -> f32
    %1 = "npu.read"(%b) {at = affine_map<(d0, d1) -> (d0, 0)>} : (tensor<4x1xf32>) -> f32
    %2 = arith.mulf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {combiner = "max", reduced = [1]} : () -> tensor<4xf32>
  return %c : tensor<4xf32>
}

// CHECK-LABEL: func.func @product_of_nothing
// CHECK: "npu.map"
// CHECK-NEXT: arith.constant 1.0
func.func @product_of_nothing(%x: tensor<4x0xf32>) -> tensor<4xf32> {
  %p = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x0xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "prod", reduced = [0]} : () -> tensor<4xf32>
  return %p : tensor<4xf32>
}
