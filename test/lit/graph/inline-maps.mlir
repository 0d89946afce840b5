// RUN: npucc-opt %s --inline-maps | FileCheck %s

// CHECK-LABEL: func.func @view_and_single_use
// CHECK-NOT: "npu.map"
// CHECK: "npu.reduce"
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1) -> (d1, d0)>}
// CHECK-NEXT: math.exp
func.func @view_and_single_use(%x: tensor<4x8xf32>) -> tensor<8xf32> {
  %t = "npu.map"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1, d0)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8x4xf32>
  %e = "npu.map"() ({
    %0 = "npu.read"(%t) : (tensor<8x4xf32>) -> f32
    %1 = math.exp %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> tensor<8x4xf32>
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%e) : (tensor<8x4xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [4]} : () -> tensor<8xf32>
  return %s : tensor<8xf32>
}

// An exp that two stages read is computed once.
// CHECK-LABEL: func.func @dear_and_shared
// CHECK: math.exp
// CHECK-NOT: math.exp
func.func @dear_and_shared(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %e = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    %1 = math.exp %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%e) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [8]} : () -> tensor<4xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%e) : (tensor<4x8xf32>) -> f32
    %1 = "npu.read"(%s) : (tensor<4xf32>) -> f32
    %2 = arith.divf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// A product's sums are rounded beside it, since a reader of two of them could not share its kernel.
// CHECK-LABEL: func.func @rounded_sums
// CHECK: "npu.contract"
// CHECK: %[[ROUNDED:.*]] = "npu.map"
// CHECK-COUNT-2: "npu.read"(%[[ROUNDED]])
func.func @rounded_sums(%x: tensor<8x8xf16>) -> tensor<8x8xf16> {
  %s = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<8x8xf16>) -> f32
    %b = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<8x8xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> tensor<8x8xf32>
  %r = "npu.map"() ({
    %0 = "npu.read"(%s) : (tensor<8x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8x8xf16>
  %y = "npu.map"() ({
    %0 = "npu.read"(%r) : (tensor<8x8xf16>) -> f32
    %1 = "npu.read"(%r) {at = affine_map<(d0, d1) -> (d1, d0)>} : (tensor<8x8xf16>) -> f32
    %2 = arith.addf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<8x8xf16>
  return %y : tensor<8x8xf16>
}
