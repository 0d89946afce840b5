// RUN: npucc-opt %s --tile --select-instructions --insert-dma=target=ascend910b --legalize=target=ascend910b | FileCheck %s

// Rows of 77 are padded to 80, so that one flat instruction covers the tile. f16 computes in f32.
// CHECK-LABEL: func.func @short_rows
// CHECK-SAME: ascend.cores = 2
// CHECK: sizes: [8, 77], strides: [80, 1]
// CHECK: "ascend.load"
// CHECK: "ascend.cast"({{.*}}) {rounding = "rint"} : (memref<640xf16, "ub">, memref<640xf32, "ub">)
// CHECK: "ascend.unary"({{.*}}) {function = "exp"} : (memref<640xf32, "ub">, memref<640xf32, "ub">)
// CHECK: "ascend.cast"
// CHECK: "ascend.store"
func.func @short_rows(%x: tensor<16x77xf16>) -> tensor<16x77xf16> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<16x77xf16>) -> f32
    %e = math.exp %a : f32
    "npu.yield"(%e) : (f32) -> ()
  }) {tiles = [8, 0]} : () -> tensor<16x77xf16>
  return %y : tensor<16x77xf16>
}

// Strided taps are gathers through one table, which is made before the loop over tiles.
// CHECK-LABEL: func.func @strided_window
// CHECK: "ascend.arange"
// CHECK: scf.for
// CHECK: "ascend.gather"(%{{.*}}, %[[TABLE:.*]], %{{.*}}) :
// CHECK: "ascend.gather"(%{{.*}}, %[[TABLE]], %{{.*}}) :
// CHECK: function = "max"
// CHECK-NOT: memref.load
func.func @strided_window(%x: tensor<8192xf32>) -> tensor<4096xf32> attributes {npu.shared = 1} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0) -> (2 * d0)>} : (tensor<8192xf32>) -> f32
    %b = "npu.read"(%x) {at = affine_map<(d0) -> (2 * d0 + 1)>} : (tensor<8192xf32>) -> f32
    %m = arith.maximumf %a, %b : f32
    "npu.yield"(%m) : (f32) -> ()
  }) {tiles = [32]} : () -> tensor<4096xf32>
  return %y : tensor<4096xf32>
}

// A reduce leaves out the padding.
// CHECK-LABEL: func.func @row_sums
// CHECK: "ascend.reduce"({{.*}}) {dim = 1 : i64, function = "sum"} : (memref<8x5xf32, strided<[8, 1]>, "ub">
func.func @row_sums(%x: tensor<8x5xf32>) -> tensor<8xf32> attributes {npu.shared = 1} {
  %y = "npu.reduce"() ({
    %a = "npu.read"(%x) : (tensor<8x5xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "sum", reduced = [5]} : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}
