// RUN: npucc-opt %s --tile --stagger-steps=target=x86-64-v3 | FileCheck %s

!x = tensor<128x32xf32, [1024, 1]>
!w = tensor<128x64xf32, [64, 1]>
!y = tensor<32x64xf32, [64, 1]>

// CHECK: %[[COPY:.*]] = "npu_tile.alloc"() {{.*}} tensor<128x48xf32
// CHECK: "npu_tile.map"(%[[COPY]])
// CHECK: "npu_tile.contract"
// CHECK: "npu.read"(%[[COPY]])
func.func @weight_gradient(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d2, d0)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [128]} : () -> !y
  return %y : !y
}
