// RUN: npucc-opt %s --fold-positions | FileCheck %s

// CHECK: "npu.holds"() {{.*}}d0 - d1 - 1
// CHECK-NOT: arith.cmpi
func.func @below_the_diagonal() -> tensor<8x8xi1> {
  %y = "npu.map"() ({
    %row = "npu.index"() {value = affine_map<(d0, d1) -> (d0)>} : () -> i64
    %column = "npu.index"() {value = affine_map<(d0, d1) -> (d1)>} : () -> i64
    %distance = arith.subi %column, %row : i64
    %zero = arith.constant 0 : i64
    %below = arith.cmpi slt, %distance, %zero : i64
    "npu.yield"(%below) : (i1) -> ()
  }) : () -> tensor<8x8xi1>
  return %y : tensor<8x8xi1>
}

// CHECK-LABEL: @up_to_a_position
// CHECK: arith.trunci
// CHECK: arith.cmpi sle, {{.*}} : i32
func.func @up_to_a_position(%at: tensor<i64>) -> tensor<8xi1> {
  %y = "npu.map"() ({
    %slot = "npu.index"() {value = affine_map<(d0) -> (d0)>} : () -> i64
    %last = "npu.read"(%at) : (tensor<i64>) -> i64
    %seen = arith.cmpi sle, %slot, %last : i64
    "npu.yield"(%seen) : (i1) -> ()
  }) : () -> tensor<8xi1>
  return %y : tensor<8xi1>
}
