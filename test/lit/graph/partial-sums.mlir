// RUN: npucc-opt %s --fuse=target=x86-64-v3 | FileCheck %s

!x = tensor<509x32xf32, [32, 1]>
!rows = tensor<509xf32, [1]>
!columns = tensor<32xf32, [1]>

// One kernel takes both sums of a chunk of rows, and a second adds up the chunks.
// CHECK: %[[BOTH:.*]]:2 = call @kernel_0(%arg0) {{.*}} -> (tensor<8x64xf32, [64, 1]>, tensor<8x32xf32
// CHECK: call @kernel_1(%[[BOTH]]#1)
// CHECK: reduced = [32], where = affine_map<(d0, d1) -> (d0 * -64 - d1 + 508)>
// CHECK: reduced = [64], where = affine_map<(d0, d1, d2) -> (d0 * -64 - d2 + 508)>
func.func @both(%x: !x) -> (!rows, !columns) {
  %r = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1)>} : (!x) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [32]} : () -> !rows
  %c = "npu.reduce"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d1, d0)>} : (!x) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [509]} : () -> !columns
  return %r, %c : !rows, !columns
}
