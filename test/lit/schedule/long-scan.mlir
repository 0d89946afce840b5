// RUN: npucc-opt %s --schedule=target=ascend910b --tile | FileCheck %s

// CHECK: "npu_tile.map"(%[[CARRY:.*]]) (
// CHECK: "npu_tile.loop"
// CHECK: "npu_tile.scan"
// CHECK: parallel = [4096]
// CHECK: "npu_tile.map"(%arg1)
// CHECK: "npu_tile.map"(%[[CARRY]])
// CHECK: [4095]
// CHECK: extents = [25]
func.func @long_scan(%x: tensor<100000xf32>) -> tensor<100000xf32> attributes {npu.shared = 0} {
  %y = "npu.scan"() ({
    %a = "npu.read"(%x) : (tensor<100000xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "sum", along = [0]} : () -> tensor<100000xf32>
  return %y : tensor<100000xf32>
}
