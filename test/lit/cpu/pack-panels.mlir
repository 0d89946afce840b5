// RUN: npucc-opt %s --split-input-file --tile --pack-panels=target=x86-64-v3 | FileCheck %s

!x = tensor<9x8xf32, [8, 1]>
!w = tensor<32x8xf32, [8, 1]>
!y = tensor<9x32xf32, [32, 1]>

// CHECK: %[[PANELS:.*]] = "npu_tile.alloc"() {{.*}} tensor<2x8x16xf32
// CHECK: "npu_tile.map"(%[[PANELS]])
// CHECK-NEXT: "npu.read"(%arg1) {at = affine_map<(d0, d1, d2, d3, d4) -> (d2 * 16 + d4, d3)>}
// CHECK: "npu_tile.contract"
// CHECK: "npu.read"(%[[PANELS]])
func.func @linear(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}

// -----

!x = tensor<9x8xf32, [8, 1]>
!w = tensor<8x16xf32, [16, 1]>
!y = tensor<9x16xf32, [16, 1]>

// A matrix that is one panel already is not copied.
// CHECK-NOT: "npu_tile.alloc"
// CHECK: sym_name = "narrow"
func.func @narrow(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}
