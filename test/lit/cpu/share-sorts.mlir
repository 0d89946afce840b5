// RUN: npucc-opt %s --share-sorts=target=x86-64-v3,cores=2 | FileCheck %s

// CHECK: "npu.sort"
// CHECK: () -> tensor<1x2x131072xi32>
// CHECK-COUNT-5: "npu.reduce"
// CHECK: "npu.sort"
// CHECK: () -> tensor<1x512x512xi32>
func.func @long(%x: tensor<262144xi32>) -> tensor<1x262144xi32> {
  %y = "npu.sort"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<262144xi32>) -> i32
    "npu.yield"(%a) : (i32) -> ()
  }) {along = [0, 1]} : () -> tensor<1x262144xi32>
  return %y : tensor<1x262144xi32>
}
