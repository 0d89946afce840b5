// RUN: npucc-opt %s --split-input-file --schedule=target=x86-64-v3 --tile --sink-epilogues | FileCheck %s

!x = tensor<6x1152xf32, [1152, 1]>
!w = tensor<16x1152xf32, [1152, 1]>
!s = tensor<6x16xf32, [16, 1]>
!y = tensor<6x16xf32, [16, 1]>

// CHECK: "npu_tile.loop"
// CHECK: "npu_tile.contract"
// CHECK: resume
// CHECK-NEXT: "npu_tile.map"
// CHECK: arith.maximumf
// CHECK: where = affine_map<({{.*}}) -> (d2 - 2)>
// CHECK-NEXT: extents = [3]
func.func @linear(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %s = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [1152]} : () -> !s
  %y = "npu.map"() ({
    %0 = "npu.read"(%s) : (!s) -> f32
    %zero = arith.constant 0.0 : f32
    %1 = arith.maximumf %0, %zero : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !y
  return %y : !y
}
