// RUN: npucc-opt %s --split-input-file --schedule=target=x86-64-v3 | FileCheck %s

!x = tensor<128x768xf32, [768, 1]>
!w = tensor<3072x768xf32, [768, 1]>
!s = tensor<128x3072xf32, [3072, 1]>
!y = tensor<128x3072xf32, [3072, 1]>

// Tiles take all the rows, so that the weights are packed once. The map gets the same tiles.
// CHECK: tiles = [128, [[COLUMNS:16|32|48|64]], 384]
// CHECK: tiles = [128, [[COLUMNS]]]
func.func @linear(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %s = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [768]} : () -> !s
  %y = "npu.map"() ({
    %0 = "npu.read"(%s) : (!s) -> f32
    %zero = arith.constant 0.0 : f32
    %1 = arith.maximumf %0, %zero : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !y
  return %y : !y
}

// -----

!x = tensor<12x8xf32, [8, 1]>
!w = tensor<16x8xf32, [8, 1]>
!y = tensor<12x16xf32, [16, 1]>

// A small product is one tile.
// CHECK: tiles = [12, 16, 8]
func.func @linear(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}
