// RUN: npucc-opt %s --split-input-file --fuse=target=x86-64-v3 | FileCheck %s

// CHECK-LABEL: func.func @through_a_reduction
// CHECK-NEXT: call @[[KERNEL:.*]](%arg0)
// CHECK-NOT: call
// CHECK: func.func @[[KERNEL]]{{.*}} attributes {npu.shared = 1 : i64}
// CHECK: "npu.reduce"
// CHECK: "npu.map"
func.func @through_a_reduction(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<512x512xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [512]} : () -> tensor<512xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<512x512xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<512xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<512x512xf32>
  return %y : tensor<512x512xf32>
}

// -----

// Each row needs another row's result, so no tile could run by itself.
// CHECK-LABEL: func.func @no_shared_axis
// CHECK-COUNT-2: call @
func.func @no_shared_axis(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<512x512xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [512]} : () -> tensor<512xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<512x512xf32>) -> f32
    %1 = "npu.read"(%m) {at = affine_map<(d0, d1) -> (511 - d0)>} : (tensor<512xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<512x512xf32>
  return %y : tensor<512x512xf32>
}
