// RUN: npucc-opt %s --schedule=target=x86-64-v3 --tile --split-spans | FileCheck %s

// CHECK: "npu_tile.map"
// CHECK-NOT: npu.holds
// CHECK: math.sin
// CHECK: "npu_tile.map"
// CHECK-NOT: math.sin
// CHECK-NOT: arith.select
// CHECK: d0 + 16
func.func @cat(%a: tensor<16xf32>, %b: tensor<8xf32>) -> tensor<24xf32> attributes {npu.shared = 0} {
  %y = "npu.map"() ({
    %first = "npu.holds"() {value = affine_map<(d0) -> (15 - d0)>} : () -> i1
    %u = "npu.read"(%a) {guards = affine_map<(d0) -> (15 - d0)>} : (tensor<16xf32>) -> f32
    %v = "npu.read"(%b) {at = affine_map<(d0) -> (d0 - 16)>, guards = affine_map<(d0) -> (d0 - 16)>} : (tensor<8xf32>) -> f32
    %sine = math.sin %u : f32
    %either = arith.select %first, %sine, %v : f32
    "npu.yield"(%either) : (f32) -> ()
  }) : () -> tensor<24xf32>
  return %y : tensor<24xf32>
}
