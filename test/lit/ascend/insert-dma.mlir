// RUN: npucc-opt %s --tile --insert-dma=target=ascend910b | FileCheck %s

// The taps of a window share one load, with a halo.
// CHECK: "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<65xf32
// CHECK: "npu.read"(%arg0) {at = affine_map<(d0, d1) -> (d0 * 64 + d1)>}
// CHECK-NOT: "npu.read"(%arg0)
// CHECK: sym_name = "window"
func.func @window(%x: tensor<129xf32>) -> tensor<64xf32> attributes {npu.shared = 1} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0) -> (2 * d0)>} : (tensor<129xf32>) -> f32
    %b = "npu.read"(%x) {at = affine_map<(d0) -> (2 * d0 + 2)>} : (tensor<129xf32>) -> f32
    %m = arith.maximumf %a, %b : f32
    "npu.yield"(%m) : (f32) -> ()
  }) {tiles = [32]} : () -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// A row that two loops stream is loaded once, before both.
// CHECK: "npu.read"(%arg0)
// CHECK: parallel = [1, 30000]
// CHECK-NOT: "npu.read"(%arg0)
// CHECK: sym_name = "resident"
!rows = tensor<2x30000xf32>
func.func @resident(%x: !rows) -> !rows attributes {npu.shared = 1} {
  %top = "npu.reduce"() ({
    %a = "npu.read"(%x) : (!rows) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "max", reduced = [30000], tiles = [1, 2000]} : () -> tensor<2xf32>
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (!rows) -> f32
    %b = "npu.read"(%top) : (tensor<2xf32>) -> f32
    %c = arith.subf %a, %b : f32
    "npu.yield"(%c) : (f32) -> ()
  }) {tiles = [1, 2000]} : () -> !rows
  return %y : !rows
}

// A lookup in a large table loads one row at a time.
// CHECK: "npu_tile.loop"
// CHECK: "npu.read"(%arg0, %{{.*}}) {{.*}}lookups
// CHECK: parallel = [1, 64]
// CHECK-NEXT: extents = [8]
// CHECK: sym_name = "embedding"
func.func @embedding(%table: tensor<9000x64xf32>, %ids: tensor<16xi32>) -> tensor<16x64xf32> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %id = "npu.read"(%ids) : (tensor<16xi32>) -> i32
    %a = "npu.read"(%table, %id) {at = affine_map<(d0, d1) -> (0, d1)>, lookups = [0]} : (tensor<9000x64xf32>, i32) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {tiles = [8, 0]} : () -> tensor<16x64xf32>
  return %y : tensor<16x64xf32>
}
