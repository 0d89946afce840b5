// RUN: npucc-opt %s --split-input-file --schedule=target=ascend910b --tile | FileCheck %s --check-prefix=TILES
// RUN: npucc-opt %s --split-input-file --compile-to-target=target=ascend910b --emit-hivm | FileCheck %s

// A key takes two digits. The places rise already, so they take none.
// TILES: "npu_tile.sort"
// TILES: 2, 100]
// CHECK-LABEL: func.func @short_rows
// CHECK-COUNT-2: "hivm.hir.vsort"({{.*}}) {descending = true
// CHECK-NOT: vsort
func.func @short_rows(%x: tensor<4x100xi32>) -> tensor<4x2x100xi32> attributes {npu.shared = 1} {
  %y = "npu.sort"() ({
    %key = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x100xi32>) -> i32
    %place = "npu.index"() {value = affine_map<(d0, d1, d2) -> (d2)>} : () -> i32
    "npu.yield"(%key, %place) : (i32, i32) -> ()
  }) {along = [1, 2]} : () -> tensor<4x2x100xi32>
  return %y : tensor<4x2x100xi32>
}

// -----

// TILES: "npu_tile.loop"
// TILES: "npu_tile.sort"
// TILES: parallel = [1, 2, 1024]
// TILES: "npu_tile.sort"
// TILES: parallel = [1, 2, 1024], resume
// CHECK-LABEL: func.func @long_rows
// CHECK-COUNT-2: "hivm.hir.vsort"
// CHECK: arith.xori
// CHECK-COUNT-4: "hivm.hir.vsort"
func.func @long_rows(%x: tensor<4x100000xi32>) -> tensor<4x2x100000xi32> attributes {npu.shared = 1} {
  %y = "npu.sort"() ({
    %key = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x100000xi32>) -> i32
    %place = "npu.index"() {value = affine_map<(d0, d1, d2) -> (d2)>} : () -> i32
    "npu.yield"(%key, %place) : (i32, i32) -> ()
  }) {along = [1, 2]} : () -> tensor<4x2x100000xi32>
  return %y : tensor<4x2x100000xi32>
}
