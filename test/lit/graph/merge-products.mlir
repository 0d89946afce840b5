// RUN: npucc-opt %s --merge-products="target=ascend910b weights=1,2" | FileCheck %s
// RUN: npucc-opt %s --merge-products="target=ascend910b weights=1" | FileCheck %s --check-prefix=APART

// CHECK: %[[WEIGHTS:.*]] = "npu.map"
// CHECK: -> tensor<6x12xf16
// CHECK: "npu.contract"
// CHECK: "npu.read"(%[[WEIGHTS]])
// CHECK: -> tensor<8x12xf32
// CHECK-NOT: "npu.contract"
// CHECK: %[[BOTH:.*]] = "npu.map"
// CHECK: -> tensor<8x12xf16
// CHECK: "npu.read"(%[[BOTH]])
// CHECK: "npu.read"(%[[BOTH]]) {{.*}}(d0, d1 + 8)

// Weights that each call gives would have to be copied in each.
// APART-COUNT-2: "npu.contract"
func.func @projections(%x: tensor<8x6xf16>, %wq: tensor<8x6xf16>, %wk: tensor<4x6xf16>) -> tensor<8x4xf16> {
  %qs = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<8x6xf16>) -> f32
    %b = "npu.read"(%wq) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<8x6xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [6]} : () -> tensor<8x8xf32>
  %q = "npu.map"() ({
    %0 = "npu.read"(%qs) : (tensor<8x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8x8xf16>
  %ks = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<8x6xf16>) -> f32
    %b = "npu.read"(%wk) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<4x6xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [6]} : () -> tensor<8x4xf32>
  %k = "npu.map"() ({
    %0 = "npu.read"(%ks) : (tensor<8x4xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8x4xf16>
  %y = "npu.map"() ({
    %0 = "npu.read"(%q) {at = affine_map<(d0, d1) -> (d0, d1)>} : (tensor<8x8xf16>) -> f32
    %1 = "npu.read"(%k) : (tensor<8x4xf16>) -> f32
    %2 = arith.mulf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<8x4xf16>
  return %y : tensor<8x4xf16>
}
