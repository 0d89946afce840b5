// RUN: npucc-opt %s --tile --keep-results=target=ascend910b | FileCheck %s

// The sums grow in the scratchpad as the row streams by, and are stored once, after the loop.
// CHECK: "npu_tile.map"(%[[SUMS:.*]]) (
// CHECK: "npu_tile.loop"
// CHECK: "npu_tile.reduce"(%[[PART:.*]]) (
// CHECK-NOT: resume
// CHECK: "npu_tile.map"(%[[SUMS]])
// CHECK-NEXT: "npu.read"(%[[SUMS]])
// CHECK-NEXT: "npu.read"(%[[PART]])
// CHECK: extents = [4]
// CHECK-NEXT: "npu_tile.map"(%arg1)
// CHECK-NEXT: "npu.read"(%[[SUMS]])
func.func @sums(%x: tensor<16x1024xf32>) -> tensor<16xf32> attributes {npu.shared = 1} {
  %y = "npu.reduce"() ({
    %a = "npu.read"(%x) : (tensor<16x1024xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "sum", reduced = [1024], tiles = [8, 256]} : () -> tensor<16xf32>
  return %y : tensor<16xf32>
}
