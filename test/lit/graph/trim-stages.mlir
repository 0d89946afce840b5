// RUN: npucc-opt %s --split-input-file --trim-stages | FileCheck %s

// CHECK-LABEL: @last_row
// CHECK: "npu.read"(%arg0) {{.*}}(8, d2)
// CHECK: () -> tensor<1x50xf32>
// CHECK: "npu.read"({{.*}}(0, d0)
func.func @last_row(%x: tensor<9x8xf32>, %w: tensor<8x50xf32>) -> tensor<50xf32> {
  %y = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<9x8xf32>) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<8x50xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [8]} : () -> tensor<9x50xf32>
  %z = "npu.map"() ({
    %a = "npu.read"(%y) {at = affine_map<(d0) -> (8, d0)>} : (tensor<9x50xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) : () -> tensor<50xf32>
  return %z : tensor<50xf32>
}

// -----

// CHECK-LABEL: @a_check_sees_everything
// CHECK: () -> tensor<9xi1>
func.func @a_check_sees_everything(%x: tensor<9xi1>) -> tensor<i1> {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<9xi1>) -> i1
    %b = "npu.check"(%a) {message = "false"} : (i1) -> i1
    "npu.yield"(%b) : (i1) -> ()
  }) : () -> tensor<9xi1>
  %z = "npu.map"() ({
    %a = "npu.read"(%y) {at = [8]} : (tensor<9xi1>) -> i1
    "npu.yield"(%a) : (i1) -> ()
  }) : () -> tensor<i1>
  return %z : tensor<i1>
}
