// RUN: npucc-opt %s --tie-results --split-input-file | FileCheck %s
// RUN: npucc-opt %s --tie-results --fuse --split-input-file | npucc-opt --split-input-file | FileCheck %s --check-prefix=FUSED

// The old element that is wanted after the write is set aside before it.
// CHECK-LABEL: @slice(
// CHECK: %[[OLD:.*]] = "npu.map"()
// CHECK: -> tensor<f32
// CHECK: %[[NEW:.*]] = "npu.scatter"(%arg0)
// CHECK: "npu.read"(%[[OLD]])
// CHECK: "npu.read"(%[[NEW]])

// The kernel that writes sees only the slice.
// FUSED-LABEL: @slice(
// FUSED: %[[PART:.*]] = "npu.part"(%arg0) {{.*}}offset = {{.*}}3{{.*}} -> tensor<2xf32
// FUSED: %[[WRITTEN:.*]] = call @{{.*}}(%[[PART]])
// FUSED: "npu.update"(%[[WRITTEN]], %arg0)
func.func @slice(%x: tensor<64xf32>) -> (tensor<64xf32>, tensor<f32>) attributes {npu.writes = array<i64: 0>} {
  %y = "npu.scatter"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0) -> (d0)>} : (tensor<64xf32>) -> f32
    %1 = arith.constant 0.0 : f32
    %2 = "npu.index"() {value = affine_map<(d0, d1) -> (d1 + 3)>} : () -> i32
    "npu.position"(%2) : (i32) -> ()
    "npu.yield"(%0, %1) : (f32, f32) -> ()
  }) {combiner = "set", along = [0], reduced = [2]} : () -> tensor<64xf32>
  %z = "npu.map"() ({
    %0 = "npu.read"(%x) {at = affine_map<() -> (3)>} : (tensor<64xf32>) -> f32
    %1 = "npu.read"(%y) {at = affine_map<() -> (4)>} : (tensor<64xf32>) -> f32
    %2 = arith.addf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<f32>
  return %y, %z : tensor<64xf32>, tensor<f32>
}

// -----

// A check needs the new value, so that is copied in once the check has passed.
// CHECK-LABEL: @checked(
// CHECK: %[[NEW:.*]] = "npu.map"()
// CHECK: "npu.check"
// CHECK: "npu.map"(%arg0)
// CHECK-NEXT: "npu.read"(%[[NEW]])
func.func @checked(%x: tensor<8xi1>, %v: tensor<8xi1>) -> (tensor<8xi1>, tensor<8xi1>) attributes {npu.writes = array<i64: 0>} {
  %y = "npu.map"() ({
    %0 = "npu.read"(%v) : (tensor<8xi1>) -> i1
    "npu.yield"(%0) : (i1) -> ()
  }) : () -> tensor<8xi1>
  %z = "npu.map"() ({
    %0 = "npu.read"(%y) : (tensor<8xi1>) -> i1
    %1 = "npu.check"(%0) {message = "false"} : (i1) -> i1
    "npu.yield"(%1) : (i1) -> ()
  }) : () -> tensor<8xi1>
  return %y, %z : tensor<8xi1>, tensor<8xi1>
}

// -----

// A small update is made in place all the same. It is undone before the check can fail.
// CHECK-LABEL: @undone(
// CHECK: %[[NEW:.*]] = "npu.scatter"(%arg0)
// CHECK-NOT: "npu.check"
// CHECK: %[[UNDONE:.*]] = "npu.scatter"(%[[NEW]])
// CHECK: "npu.check"
// CHECK: return %[[UNDONE]]
func.func @undone(%x: tensor<65536xi1>, %v: tensor<i1>) -> (tensor<65536xi1>, tensor<i1>) attributes {npu.writes = array<i64: 0>} {
  %y = "npu.scatter"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0) -> (d0)>} : (tensor<65536xi1>) -> i1
    %1 = "npu.read"(%v) : (tensor<i1>) -> i1
    %2 = "npu.index"() {value = affine_map<(d0, d1) -> (d1 + 3)>} : () -> i32
    "npu.position"(%2) : (i32) -> ()
    "npu.yield"(%0, %1) : (i1, i1) -> ()
  }) {combiner = "set", along = [0], reduced = [2]} : () -> tensor<65536xi1>
  %z = "npu.map"() ({
    %0 = "npu.read"(%y) {at = [4]} : (tensor<65536xi1>) -> i1
    %1 = "npu.check"(%0) {message = "false"} : (i1) -> i1
    "npu.yield"(%1) : (i1) -> ()
  }) : () -> tensor<i1>
  return %y, %z : tensor<65536xi1>, tensor<i1>
}
