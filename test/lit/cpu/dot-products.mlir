// RUN: npucc-opt %s --tile --pack-panels=target=armv8-a,sdot=1 | FileCheck %s --check-prefix=PANELS
// RUN: npucc-opt %s --tile --pack-panels=target=armv8-a,sdot=1 --vectorize=target=armv8-a,sdot=1 | FileCheck %s

!x = tensor<6x30xi8, [30, 1]>
!w = tensor<30x16xi8, [16, 1]>
!y = tensor<6x16xi32, [16, 1]>

// A panel keeps each column's group of four together.
// PANELS: "npu_tile.alloc"() {{.*}} tensor<1x8x16x4xi8

// Seven whole groups, and then a masked one of two elements.
// CHECK: "+dotprod"
// CHECK-COUNT-168: llvm.call_intrinsic "llvm.aarch64.neon.sdot"
// CHECK: arith.andi
// CHECK-COUNT-24: llvm.call_intrinsic "llvm.aarch64.neon.sdot"
// CHECK-NOT: llvm.call_intrinsic
func.func @product(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> i32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (!w) -> i32
    "npu.yield"(%0, %1) : (i32, i32) -> ()
  }) {reduced = [30]} : () -> !y
  return %y : !y
}
