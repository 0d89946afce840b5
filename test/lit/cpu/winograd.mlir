// RUN: npucc-opt %s --winograd="target=x86-64-v3 weights=1" | FileCheck %s

!x = tensor<26x26x64xf32, [1664, 64, 1]>
!w = tensor<64x64x3x3xf32, [576, 9, 3, 1]>
!y = tensor<24x24x64xf32, [1536, 64, 1]>

// The image's points, the filters in panels, their points, the sums, and the results in pairs.
// CHECK-LABEL: @wide
// CHECK: -> tensor<4x4x12x12x64xf32,
// CHECK: -> tensor<4x64x3x3x16xf32,
// CHECK: -> tensor<4x4x4x64x16xf32,
// CHECK: "npu.contract"
// CHECK: reduced = [64]} : () -> tensor<4x4x12x12x64xf32,
// CHECK: -> tensor<12x2x12x2x64xf32, [3072, 1536, 128, 64, 1]>
func.func @wide(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0 + d4, d1 + d5, d3)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2, d3, d4, d5) -> (d2, d3, d4, d5)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [64, 3, 3]} : () -> !y
  return %y : !y
}

// Four pixels would not repay reading larger filters.
// CHECK-LABEL: @small
// CHECK-NOT: "npu.map"
// CHECK: reduced = [64, 3, 3]
func.func @small(%x: !x, %w: !w) -> tensor<2x2x64xf32, [128, 64, 1]> {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0 + d4, d1 + d5, d3)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2, d3, d4, d5) -> (d2, d3, d4, d5)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [64, 3, 3]} : () -> tensor<2x2x64xf32, [128, 64, 1]>
  return %y : tensor<2x2x64xf32, [128, 64, 1]>
}
