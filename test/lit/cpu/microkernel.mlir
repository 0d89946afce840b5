// RUN: npucc-opt %s --split-input-file --tile --pack-panels=target=x86-64-v3 --vectorize=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --split-input-file --tile --pack-panels=target=x86-64-v4 --vectorize=target=x86-64-v4 | FileCheck %s --check-prefix=WIDE

!x = tensor<12x32xf32, [32, 1]>
!w = tensor<128x32xf32, [32, 1]>
!s = tensor<12x128xf32, [128, 1]>
!y = tensor<12x128xf32, [128, 1]>

// Six rows of accumulators, whose sums go through the map without being stored.
// CHECK: scf.for {{.*}} -> ({{(vector<8xf32>, ){11}vector<8xf32>}})
// CHECK-COUNT-48: math.fma
// CHECK-NOT: llvm.store
// CHECK: arith.select
// CHECK-COUNT-12: llvm.store
// CHECK-NOT: llvm.store
// WIDE: scf.for {{.*}} -> ({{(vector<16xf32>, ){23}vector<16xf32>}})
func.func @linear(%x: !x, %w: !w) -> !y attributes {npu.shared = 2 : i64} {
  %s = "npu.contract"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (!x) -> f32
    %1 = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (!w) -> f32
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {reduced = [32]} : () -> !s
  %y = "npu.map"() ({
    %0 = "npu.read"(%s) : (!s) -> f32
    %zero = arith.constant 0.0 : f32
    %1 = arith.maximumf %0, %zero : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !y
  return %y : !y
}
