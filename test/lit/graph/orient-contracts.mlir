// RUN: npucc-opt %s --split-input-file --orient-contracts=target=x86-64-v3 | FileCheck %s

!x = tensor<128x7xf32, [7, 1]>
!w = tensor<64x128xf32, [128, 1]>
!s = tensor<64x7xf32>
!y = tensor<64x7xf32, [7, 1]>

// A convolution becomes channels-last, since rows of 7 pixels would waste lanes.
// CHECK-LABEL: func.func @pointwise
// CHECK: "npu.contract"
// CHECK: -> tensor<64x7xf32, [1, 64]>
func.func @pointwise(%x: !x, %w: !w) -> !y {
  %s = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [128]} : () -> !s
  %y = "npu.map"() ({
    %0 = "npu.read"(%s) : (!s) -> f32
    %zero = arith.constant 0.0 : f32
    %1 = arith.maximumf %0, %zero : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !y
  return %y : !y
}

// -----

!x = tensor<128x7xf32, [7, 1]>
!w = tensor<64x128xf32, [128, 1]>
!y = tensor<64x7xf32, [7, 1]>

// An output keeps its layout, through a copy.
// CHECK-LABEL: func.func @output
// CHECK: "npu.contract"
// CHECK: -> tensor<64x7xf32, [1, 64]>
// CHECK: "npu.map"
// CHECK: -> tensor<64x7xf32, [7, 1]>
func.func @output(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [128]} : () -> !y
  return %y : !y
}

// -----

!x = tensor<32xf32, [1]>
!w = tensor<64x32xf32, [32, 1]>
!y = tensor<64xf32, [1]>

// A matrix-vector product reuses nothing of its matrix.
// CHECK-LABEL: func.func @vector
// CHECK: "npu.reduce"
// CHECK: arith.mulf
// CHECK: combiner = "sum"
func.func @vector(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (!x) -> f32
    %1 = "npu.read"(%w) : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [32]} : () -> !y
  return %y : !y
}
