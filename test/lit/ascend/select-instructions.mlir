// RUN: npucc-opt %s --tile --select-instructions | FileCheck %s

#each = affine_map<(d0) -> (d0)>

// The chip compares integers only for equality.
// CHECK: %[[LARGER:.*]] = arith.maxsi
// CHECK-NEXT: arith.cmpi eq, %[[LARGER]]
// CHECK: sym_name = "ordered"
func.func @ordered(%x: tensor<8xi32>, %y: tensor<8xi32>) -> tensor<8xi1> attributes {npu.shared = 1} {
  %r = "npu.map"() ({
    %a = "npu.read"(%x) {at = #each} : (tensor<8xi32>) -> i32
    %b = "npu.read"(%y) {at = #each} : (tensor<8xi32>) -> i32
    %c = arith.cmpi sle, %a, %b : i32
    "npu.yield"(%c) : (i1) -> ()
  }) : () -> tensor<8xi1>
  return %r : tensor<8xi1>
}

// Its own "not equal" is false for NaN.
// CHECK: %[[SAME:.*]] = arith.cmpf oeq
// CHECK: arith.xori %[[SAME]], %true
// CHECK: sym_name = "is_nan"
func.func @is_nan(%x: tensor<8xf32>) -> tensor<8xi1> attributes {npu.shared = 1} {
  %r = "npu.map"() ({
    %a = "npu.read"(%x) {at = #each} : (tensor<8xf32>) -> f32
    %c = arith.cmpf une, %a, %a : f32
    "npu.yield"(%c) : (i1) -> ()
  }) : () -> tensor<8xi1>
  return %r : tensor<8xi1>
}

// Its conversions saturate, so a small integer wraps first.
// CHECK: arith.muli
// CHECK: arith.shli
// CHECK: arith.shrsi
// CHECK: sym_name = "wrapped"
func.func @wrapped(%x: tensor<8xi8>) -> tensor<8xi8> attributes {npu.shared = 1} {
  %r = "npu.map"() ({
    %a = "npu.read"(%x) {at = #each} : (tensor<8xi8>) -> i32
    %square = arith.muli %a, %a : i32
    "npu.yield"(%square) : (i32) -> ()
  }) : () -> tensor<8xi8>
  return %r : tensor<8xi8>
}
