// RUN: npucc-opt %s --split-input-file --pack-weights="target=x86-64-v3 weights=1" | FileCheck %s
// RUN: npucc-opt %s --split-input-file --pack-weights="target=x86-64-v4 weights=1" | FileCheck %s --check-prefix=WIDE
// RUN: npucc-opt %s --split-input-file --pack-weights="target=x86-64-v3 weights=0" | FileCheck %s --check-prefix=NONE

!x = tensor<9x8xf32, [8, 1]>
!w = tensor<100x8xf32, [8, 1]>
!y = tensor<9x100xf32, [100, 1]>

// The last panel is filled with zeros.
// CHECK: %[[PANELS:.*]] = "npu.map"
// CHECK: arith.select
// CHECK: -> tensor<7x8x16xf32
// CHECK: "npu.read"(%[[PANELS]]) {at = affine_map<(d0, d1, d2) -> (d1 floordiv 16, d2, d1 mod 16)>}
// WIDE: -> tensor<2x8x64xf32
// NONE-NOT: "npu.map"
func.func @linear(%x: !x, %w: !w) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> !y
  return %y : !y
}
