// RUN: npucc-opt %s --split-input-file --copy-operands=target=x86-64-v3 | FileCheck %s

!x = tensor<4x8xf32, [8, 1]>
!w = tensor<16x4x3xf32, [12, 3, 1]>
!y = tensor<8x16xf32, [16, 1]>

// The image is padded and made channels-last, and the conditions go.
// CHECK-LABEL: func.func @padded
// CHECK: %[[PADDED:.*]] = "npu.map"
// CHECK: arith.select
// CHECK: -> tensor<10x4xf32, [4, 1]>
// CHECK: "npu.read"(%[[PADDED]]) {at = affine_map<(d0, d1, d2, d3) -> (d0 + d3, d2)>}
// CHECK: {reduced = [4, 3]}
func.func @padded(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2, d3) -> (d2, d0 + d3 - 1)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2, d3) -> (d1, d2, d3)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [4, 3],
      where = affine_map<(d0, d1, d2, d3) -> (d0 + d3 - 1, 8 - d0 - d3)>} : () -> !y
  return %y : !y
}

// -----

!x = tensor<9x8xbf16, [8, 1]>
!w = tensor<32x8xbf16, [8, 1]>
!y = tensor<9x32xf32, [32, 1]>

// The left operand is widened once. Packing widens the other.
// CHECK-LABEL: func.func @linear
// CHECK: %[[WIDE:.*]] = "npu.map"
// CHECK: -> tensor<9x8xf32
// CHECK: "npu.read"(%[[WIDE]])
// CHECK-NEXT: "npu.read"(%arg1)
func.func @linear(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}

// -----

!x = tensor<9x8xf32, [8, 1]>
!w = tensor<32x8xf32, [8, 1]>
!y = tensor<9x32xf32, [32, 1]>

// An operand that is contiguous along the depth is read where it lies.
// CHECK-LABEL: func.func @linear
// CHECK-NOT: "npu.map"
func.func @linear(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}
