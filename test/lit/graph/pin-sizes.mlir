// RUN: npucc-opt %s --pin-sizes=numbers=1 | FileCheck %s

// CHECK: func.func @last(%arg0: tensor<?x1xf32
// CHECK: "npu.read"(%arg0) {{.*}} -> (d0, 0)
module attributes {npu.sizes = [array<i64: 5>, array<i64: 7>]} {
  func.func @last(%x: tensor<?x?xf32, {shape = affine_map<()[s0, s1] -> (s0, s1)>}>) -> tensor<?xf32, {shape = affine_map<()[s0, s1] -> (s0)>}> {
    %y = "npu.map"() ({
      %a = "npu.read"(%x) {at = affine_map<(d0)[s0, s1] -> (d0, s1 - 1)>} : (tensor<?x?xf32, {shape = affine_map<()[s0, s1] -> (s0, s1)>}>) -> f32
      "npu.yield"(%a) : (f32) -> ()
    }) : () -> tensor<?xf32, {shape = affine_map<()[s0, s1] -> (s0)>}>
    return %y : tensor<?xf32, {shape = affine_map<()[s0, s1] -> (s0)>}>
  }
}
