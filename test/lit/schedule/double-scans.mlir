// RUN: npucc-opt %s --schedule=target=x86-64-v3 --tile --double-scans | FileCheck %s

// CHECK-NOT: npu_tile.scan
// CHECK: "npu.read"({{.*}}) {at = affine_map<(d0) -> (d0 - 1)>
// CHECK: math.log1p
// CHECK: "npu.read"({{.*}}) {at = affine_map<(d0) -> (d0 - 2)>
// CHECK: "npu_tile.map"(%arg1)
// CHECK: "npu.read"({{.*}}) {at = affine_map<(d0) -> (d0 - 4)>
// CHECK-NOT: npu_tile.map
func.func @log_sums(%x: tensor<7xf32>) -> tensor<7xf32> attributes {npu.shared = 0} {
  %y = "npu.scan"() ({
    %a = "npu.read"(%x) : (tensor<7xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "log_sum", along = [0]} : () -> tensor<7xf32>
  return %y : tensor<7xf32>
}
