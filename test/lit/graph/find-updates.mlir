// RUN: npucc-opt %s --find-updates --split-input-file | FileCheck %s

// x[1].index_fill_(0, p, 0) is one scatter into x.
// CHECK-LABEL: @written
// CHECK: "npu.scatter"
// CHECK-NOT: "npu.scatter"
// CHECK: along = [0, 1]
// CHECK-NEXT: return
func.func @written(%x: tensor<4x8xf32>, %p: tensor<2xi32>) -> tensor<4x8xf32> attributes {npu.writes = array<i64: 0>} {
  %row = "npu.scatter"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0) -> (1, d0)>} : (tensor<4x8xf32>) -> f32
    %1 = arith.constant 0.0 : f32
    %2 = "npu.read"(%p) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<2xi32>) -> i32
    "npu.position"(%2) : (i32) -> ()
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {combiner = "set", along = [0], reduced = [2]} : () -> tensor<8xf32>
  %y = "npu.scatter"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1)>} : (tensor<4x8xf32>) -> f32
    %1 = "npu.read"(%row) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<8xf32>) -> f32
    %2 = arith.constant 1 : i32
    "npu.position"(%2) : (i32) -> ()
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {combiner = "set", along = [0]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// A slice that no input receives is a choice for each element.
// CHECK-LABEL: @fresh
// CHECK: "npu.map"
// CHECK: "npu.holds"
// CHECK: arith.select
func.func @fresh(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = "npu.scatter"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0) -> (d0)>} : (tensor<8xf32>) -> f32
    %1 = arith.constant 0.0 : f32
    %2 = "npu.index"() {value = affine_map<(d0, d1) -> (d1 + 3)>} : () -> i32
    "npu.position"(%2) : (i32) -> ()
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {combiner = "set", along = [0], reduced = [2]} : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}
