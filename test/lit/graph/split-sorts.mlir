// RUN: npucc-opt %s --split-sorts=target=ascend910b | FileCheck %s
// RUN: npucc-opt %s --split-sorts=target=x86-64-v3 | FileCheck %s --check-prefix=CACHED

// CHECK: along = [0, 2]} : () -> tensor<1x13x416xi32
// CHECK: "npu.map"
// CHECK: along = [0, 2]} : () -> tensor<1x13x416xi32
// CHECK: -> tensor<1x13x13x32xi32
// CHECK: along = [0, 2]} : () -> tensor<1x13x416xi32
// CHECK: along = [0, 2]} : () -> tensor<1x14x416xi32
// CHECK: "npu.map"
// CHECK: -> tensor<1x4096xi32>
// CACHED: along = [0, 1]} : () -> tensor<1x4096xi32>
func.func @one_row(%x: tensor<4096xi32>) -> tensor<1x4096xi32> {
  %y = "npu.sort"() ({
    %key = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<4096xi32>) -> i32
    "npu.yield"(%key) : (i32) -> ()
  }) {along = [0, 1]} : () -> tensor<1x4096xi32>
  return %y : tensor<1x4096xi32>
}
