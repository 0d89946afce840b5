// RUN: npucc-opt %s --invert-scatters | FileCheck %s

// CHECK-LABEL: func.func @twice_as_long
// CHECK: %[[PLACES:.*]] = "npu.map"
// CHECK: %[[ASTRAY:.*]] = "npu.reduce"
// CHECK: %[[GUESS:.*]] = "npu.map"
// CHECK: "npu.read"(%[[PLACES]]) {at = affine_map<(d0) -> (d0 floordiv 2)>}
// CHECK: "npu.scatter"
// CHECK-DAG: "npu.read"(%[[GUESS]])
// CHECK-DAG: "npu.read"(%[[ASTRAY]])
// CHECK-DAG: arith.constant -1
func.func @twice_as_long(%x: tensor<4xf32>, %p: tensor<4xi32>) -> tensor<8xf32> {
  %y = "npu.scatter"() ({
    %zero = arith.constant 0.0 : f32
    %update = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<4xf32>) -> f32
    %place = "npu.read"(%p) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<4xi32>) -> i32
    "npu.position"(%place) : (i32) -> ()
    "npu.yield"(%zero, %update) : (f32, f32) -> ()
  }) {combiner = "set", along = [0], reduced = [4]} : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @no_windows
// CHECK-NEXT: "npu.scatter"
func.func @no_windows(%x: tensor<4xf32>, %p: tensor<4xi32>) -> tensor<5xf32> {
  %y = "npu.scatter"() ({
    %zero = arith.constant 0.0 : f32
    %update = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<4xf32>) -> f32
    %place = "npu.read"(%p) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<4xi32>) -> i32
    "npu.position"(%place) : (i32) -> ()
    "npu.yield"(%zero, %update) : (f32, f32) -> ()
  }) {combiner = "set", along = [0], reduced = [4]} : () -> tensor<5xf32>
  return %y : tensor<5xf32>
}
