// RUN: npucc-opt %s --split-reductions=target=x86-64-v3 | FileCheck %s

// One result would leave three of four cores idle. The last chunk is ragged.
// CHECK-LABEL: func.func @few_results
// CHECK: reduced = [4096], where = {{.*}} -> tensor<245xf32
// CHECK: reduced = [245]} : () -> tensor<f32>
func.func @few_results(%x: tensor<1000003xf32>) -> tensor<f32> {
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<1000003xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [1000003]} : () -> tensor<f32>
  return %s : tensor<f32>
}

// CHECK-LABEL: func.func @two_passes
// CHECK: combiner = "sum"
// CHECK: arith.divf
// CHECK: %[[DEVIATION:.*]] = arith.subf
// CHECK-NEXT: arith.mulf %[[DEVIATION]], %[[DEVIATION]]
// CHECK: combiner = "sum"
func.func @two_passes(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %s = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "spread", reduced = [8]} : () -> tensor<4xf32>
  return %s : tensor<4xf32>
}
