// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: must sort words of int32
func.func @f(%x: tensor<8xf32>) -> tensor<1x8xf32> {
  %y = "npu.sort"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {along = [0, 1]} : () -> tensor<1x8xf32>
  return %y : tensor<1x8xf32>
}

// -----

// CHECK: must run along two dims
func.func @f(%x: tensor<8xi32>) -> tensor<1x8xi32> {
  %y = "npu.sort"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<8xi32>) -> i32
    "npu.yield"(%0) : (i32) -> ()
  }) {along = [1]} : () -> tensor<1x8xi32>
  return %y : tensor<1x8xi32>
}

// -----

// CHECK: must yield 2 words, not 1
func.func @f(%x: tensor<8xi32>) -> tensor<2x8xi32> {
  %y = "npu.sort"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<8xi32>) -> i32
    "npu.yield"(%0) : (i32) -> ()
  }) {along = [0, 1]} : () -> tensor<2x8xi32>
  return %y : tensor<2x8xi32>
}

// -----

// CHECK: cannot use the axis of its words
func.func @f(%x: tensor<8xi32>) -> tensor<2x8xi32> {
  %y = "npu.sort"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0)>} : (tensor<8xi32>) -> i32
    "npu.yield"(%0, %0) : (i32, i32) -> ()
  }) {along = [0, 1]} : () -> tensor<2x8xi32>
  return %y : tensor<2x8xi32>
}

// -----

// CHECK: can merge pieces only in global memory
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"global", tensor<8xf32>>):
  "npu_tile.grid"() ({
    %b = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<1x64xi32>>
    "npu_tile.sort"(%b) ({
      %0 = arith.constant 0 : i32
      "npu.yield"(%0) : (i32) -> ()
    }) {along = [0, 1], at = affine_map<(d0, d1, d2) -> (0, d2)>, parallel = [1, 32], resume}
      : (!npu_tile.buffer<"scratch", tensor<1x64xi32>>) -> ()
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()
