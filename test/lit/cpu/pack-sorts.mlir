// RUN: npucc-opt %s --split-input-file --schedule=target=x86-64-v3 --tile --pack-sorts=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --split-input-file --compile-to-target=target=x86-64-v3 | FileCheck %s --check-prefix=CODE

// A long row is padded to whole blocks of eight vectors, and its records are neighbours.
// CHECK: %[[ROWS:.*]] = "npu_tile.alloc"() {{.*}}x1x132xi64
// CHECK: "npu_tile.map"(%[[ROWS]])
// CHECK: arith.shli
// CHECK: arith.constant 9223372036854775807 : i64
// CHECK: "npu_tile.sort"(%[[ROWS]])
// CHECK: parallel = [1, 1, 128]
// CHECK-COUNT-2: "npu_tile.map"(%arg1)
// CODE: llvm.func @long_rows
// CODE: vector.shuffle
// CODE: arith.minsi {{.*}} : vector<4xi64>
func.func @long_rows(%x: tensor<4x100xi32>) -> tensor<4x2x100xi32> attributes {npu.shared = 1} {
  %y = "npu.sort"() ({
    %key = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x100xi32>) -> i32
    %place = "npu.index"() {value = affine_map<(d0, d1, d2) -> (d2)>} : () -> i32
    "npu.yield"(%key, %place) : (i32, i32) -> ()
  }) {along = [1, 2]} : () -> tensor<4x2x100xi32>
  return %y : tensor<4x2x100xi32>
}

// -----

// Short rows are sorted side by side, one to a lane.
// CHECK: "npu_tile.sort"
// CHECK: parallel = [4, 1, 9]
func.func @short_rows(%x: tensor<64x9xi32>) -> tensor<64x2x9xi32> attributes {npu.shared = 1} {
  %y = "npu.sort"() ({
    %key = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<64x9xi32>) -> i32
    %place = "npu.index"() {value = affine_map<(d0, d1, d2) -> (d2)>} : () -> i32
    "npu.yield"(%key, %place) : (i32, i32) -> ()
  }) {along = [1, 2]} : () -> tensor<64x2x9xi32>
  return %y : tensor<64x2x9xi32>
}
