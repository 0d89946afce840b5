// RUN: npucc-opt %s --simplify | npucc-opt --simplify | FileCheck %s

// A checked lookup into a tensor of dynamic size, through the Python mirror and text, twice.
// CHECK: npu.sizes = [array<i64: 5, 100>]
// CHECK: "npu.index"() {value = affine_map<()[s0] -> (s0)>}
// CHECK: "npu.check"({{.*}}) {message = "out of \22range\22"}
// CHECK: "npu.read"(%arg0, {{.*}}) {at = {{.*}}, lookups = [0]}
// CHECK: "npu.narrow"({{.*}}) {to = bf16}
module attributes {npu.sizes = [array<i64: 5, 100>]} {
  func.func @lookup(%x: tensor<?x8xf16, {shape = affine_map<()[s0] -> (s0, 8)>}>, %rows: tensor<4xi64>) -> tensor<4x8xf32> {
    %y = "npu.map"() ({
      %0 = "npu.read"(%rows) {at = affine_map<(d0, d1) -> (d0)>} : (tensor<4xi64>) -> i64
      %1 = "npu.index"() {value = affine_map<()[s0] -> (s0)>} : () -> i64
      %2 = arith.cmpi slt, %0, %1 : i64
      %3 = "npu.check"(%2) {message = "out of \"range\""} : (i1) -> i1
      %4 = arith.constant 0 : i64
      %5 = arith.select %3, %0, %4 : i64
      %6 = "npu.read"(%x, %5) {at = affine_map<(d0, d1) -> (0, d1)>, lookups = array<i64: 0>} : (tensor<?x8xf16, {shape = affine_map<()[s0] -> (s0, 8)>}>, i64) -> f32
      %7 = "npu.narrow"(%6) {to = bf16} : (f32) -> f32
      "npu.yield"(%7) : (f32) -> ()
    }) : () -> tensor<4x8xf32>
    return %y : tensor<4x8xf32>
  }
}
