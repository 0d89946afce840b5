// RUN: npucc-opt %s --pack-weights="target=x86-64-v3 weights=1,2" | FileCheck %s --check-prefix=PACKED
// RUN: npucc-opt %s --fuse=target=x86-64-v3 --tile --pack-panels=target=x86-64-v3 --vectorize=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --orient-contracts=target=ascend910b | FileCheck %s --check-prefix=SUM

!a = tensor<6x64xi8, [64, 1]>
!b = tensor<8x64xui8, [64, 1]>
!t = tensor<8x2xf16, [2, 1]>
!y = tensor<6x8xf32, [8, 1]>

// Eight steps of a group lie in four bytes, and the scales get panels too.
// PACKED: arith.shli
// PACKED: -> tensor<1x2x4x8x4xui8
// PACKED: -> tensor<1x2x8xf16
// PACKED: "npu.contract"
// PACKED: arith.shrsi

// Six rows by eight steps are summed in 16 bits, and each row is then widened and scaled once.
// CHECK-COUNT-48: llvm.call_intrinsic "llvm.x86.avx2.pmadd.ub.sw"
// CHECK-COUNT-6: llvm.call_intrinsic "llvm.x86.avx2.pmadd.wd"
// CHECK-NOT: llvm.call_intrinsic

// A target whose units cannot scale takes it as a plain sum.
// SUM: "npu.reduce"
// SUM: arith.muli
// SUM: arith.sitofp
// SUM: arith.mulf
func.func @product(%a: !a, %b: !b, %t: !t) -> !y {
  %y = "npu.contract"() ({
    %0 = "npu.read"(%a) {at = affine_map<(d0, d1, d2, d3) -> (d0, d2 * 32 + d3)>} : (!a) -> i32
    %1 = "npu.read"(%b) {at = affine_map<(d0, d1, d2, d3) -> (d1, d2 * 32 + d3)>} : (!b) -> i32
    %mask = arith.constant 15 : i32
    %2 = arith.andi %1, %mask : i32
    %start = arith.constant 0 : i32
    %scale = "npu.read"(%t) {at = affine_map<(d0, d1, d2, d3) -> (d1, d2)>} : (!t) -> f32
    "npu.scale"(%scale) : (f32) -> ()
    "npu.yield"(%0, %2, %start) : (i32, i32, i32) -> ()
  }) {reduced = [2, 32]} : () -> !y
  return %y : !y
}
