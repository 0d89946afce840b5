// RUN: npucc-opt %s --schedule=target=ascend910b --tile --load-matrices=target=ascend910b --legalize=target=ascend910b | FileCheck %s

// The weights lie with their depth adjacent, so L1 holds their transpose.
// CHECK: ascend.core_type = "cube"
// CHECK: %[[TOTAL:.*]] = memref.alloc() : memref<{{.*}}xf32, "l0c">
// CHECK: scf.for
// CHECK: "ascend.load_matrix"{{.*}}xf16, "l1">
// CHECK: "ascend.load_matrix"{{.*}}xf16, "l1">
// CHECK: "ascend.matmul"({{.*}}, %[[TOTAL]]) {transposed = [false, true]}
// CHECK: }
// CHECK: "ascend.fixpipe"
func.func @linear(%x: tensor<300x2000xf16>, %w: tensor<500x2000xf16>) -> tensor<300x500xf32> attributes {npu.shared = 2} {
  %y = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<300x2000xf16>) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<500x2000xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [2000]} : () -> tensor<300x500xf32>
  return %y : tensor<300x500xf32>
}
