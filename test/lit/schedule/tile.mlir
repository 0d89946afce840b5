// RUN: npucc-opt %s --tile | FileCheck %s
// RUN: npucc-opt %s --tile | npucc-opt | FileCheck %s

// 20 rows in tiles of 16 leave a ragged tile, and each row is streamed in four pieces.
// CHECK: "npu_tile.grid"
// CHECK-NEXT: %[[MAX:.*]] = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<16xf32
// CHECK-NEXT: "npu_tile.map"(%[[MAX]])
// CHECK-NEXT: arith.constant 0xFF800000
// CHECK: "npu_tile.loop"
// CHECK-NEXT: "npu_tile.reduce"(%[[MAX]])
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1, d2, d3) -> (d0 * 16 + d2, d1 * 64 + d3)>}
// CHECK: resume, where = affine_map<(d0, d1, d2) -> (d0 * -16 - d2 + 19)>
// CHECK-NEXT: {extents = [4]}
// CHECK: "npu_tile.map"(%arg1)
// CHECK: {extents = [2]}
func.func @streamed(%x: tensor<20x256xf32>) -> tensor<20x256xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<20x256xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [256], tiles = [16, 64]} : () -> tensor<20xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<20x256xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<20xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {tiles = [16, 64]} : () -> tensor<20x256xf32>
  return %y : tensor<20x256xf32>
}
