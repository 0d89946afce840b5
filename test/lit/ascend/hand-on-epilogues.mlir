// RUN: npucc-opt %s --hand-on-epilogues=target=ascend910b | FileCheck %s
// RUN: npucc-opt %s --hand-on-epilogues=target=x86-64-v3 | FileCheck %s --check-prefix=ONE-KIND

!m = tensor<32x32xf32, [32, 1]>
!p = tensor<34x32xf32, [32, 1]>

// CHECK: %[[SUMS:.*]] = "npu.contract"
// CHECK: "npu.map"
// CHECK-NOT: "npu.map"
// CHECK: "npu.read"(%[[SUMS]]) {{.*}}d0 - 1, d1
// CHECK: math.exp
// CHECK-NOT: "npu.map"
// ONE-KIND-COUNT-2: "npu.map"
func.func @padded(%x: !m, %w: !m) -> !p {
  %sums = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!m) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!m) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [32]} : () -> !m
  %y = "npu.map"() ({
    %a = "npu.read"(%sums) : (!m) -> f32
    %b = math.exp %a : f32
    "npu.yield"(%b) : (f32) -> ()
  }) : () -> !m
  %p = "npu.map"() ({
    %a = "npu.read"(%y) {at = affine_map<(d0, d1) -> (d0 - 1, d1)>, guards = affine_map<(d0, d1) -> (d0 - 1, 32 - d0)>} : (!m) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) : () -> !p
  return %p : !p
}
