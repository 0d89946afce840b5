// RUN: npucc-opt %s --tile --load-matrices=target=ascend910b | FileCheck %s

// The sums are cleared before the loop over the depth, and stored after it. The weights lie with
// their depth adjacent, so their block is the transpose of what is multiplied.
// CHECK-DAG: %[[SUMS:.*]] = "npu_tile.alloc"{{.*}}<"sums", tensor<32x48xf32
// CHECK-DAG: %[[LEFT:.*]] = "npu_tile.alloc"{{.*}}<"operands", tensor<32x64xf16
// CHECK-DAG: %[[RIGHT:.*]] = "npu_tile.alloc"{{.*}}<"operands", tensor<48x64xf16
// CHECK: "npu_tile.map"(%[[SUMS]])
// CHECK: "npu_tile.loop"
// CHECK-NEXT: "npu_tile.map"(%[[LEFT]])
// CHECK-NEXT: "npu.read"(%arg0)
// CHECK: "npu_tile.map"(%[[RIGHT]])
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK: "npu_tile.contract"(%[[SUMS]])
// CHECK-NEXT: "npu.read"(%[[LEFT]])
// CHECK-NEXT: "npu.read"(%[[RIGHT]])
// CHECK: "npu_tile.map"(%arg2)
// CHECK-NEXT: "npu.read"(%[[SUMS]])
func.func @linear(%x: tensor<64x256xf16>, %w: tensor<96x256xf16>) -> tensor<64x96xf32> attributes {npu.shared = 2} {
  %y = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<64x256xf16>) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<96x256xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [256], tiles = [32, 48, 64]} : () -> tensor<64x96xf32>
  return %y : tensor<64x96xf32>
}
