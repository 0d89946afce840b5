// RUN: npucc-opt %s --schedule=target=ascend910b --tile | FileCheck %s

// CHECK: "npu_tile.map"(%[[CARRY:.*]]) (
// CHECK: "npu_tile.loop"
// CHECK: "npu_tile.scan"
// CHECK: parallel = affine_map<() -> (4096)>
// CHECK: "npu_tile.map"(%arg1)
// CHECK: "npu_tile.map"(%[[CARRY]])
// CHECK: -> (4095)>
// CHECK: extents = affine_map<() -> (25)>
func.func @long_scan(%x: tensor<100000xf32>) -> tensor<100000xf32> attributes {npu.shared = 0} {
  %y = "npu.scan"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0) -> (d0)>} : (tensor<100000xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "sum", along = array<i64: 0>} : () -> tensor<100000xf32>
  return %y : tensor<100000xf32>
}
