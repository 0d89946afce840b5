// RUN: npucc-opt %s --tile --vectorize=target=x86-64-v3 | FileCheck %s --check-prefixes=CHECK,AVX2
// RUN: npucc-opt %s --tile --vectorize=target=x86-64-v4 | FileCheck %s --check-prefixes=CHECK,AVX512
// RUN: npucc-opt %s --tile --vectorize=target=armv8-a | FileCheck %s --check-prefixes=CHECK,NEON

// A row of 1001 needs no mask: its last vector moves back over the one before.
// CHECK: llvm.func @rows{{.*}}target_cpu = {{.*}}target_features =
// CHECK-NOT: masked
// AVX2: llvm.load {{.*}} -> vector<8xf32>
// AVX2: arith.cmpf uno
// AVX512: llvm.load {{.*}} -> vector<16xf32>
// NEON: arith.maximumf {{.*}} vector<4xf32>
// CHECK-NOT: masked
// CHECK: llvm.return
func.func @rows(%x: tensor<64x1001xf32>) -> tensor<64x1001xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<64x1001xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [1001], tiles = [1, 0]} : () -> tensor<64xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<64x1001xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<64xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {tiles = [1, 0]} : () -> tensor<64x1001xf32>
  return %y : tensor<64x1001xf32>
}
