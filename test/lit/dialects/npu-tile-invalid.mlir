// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: must hold one grid and nothing else
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"global", tensor<8xf32>>):
  %b = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<8xf32>>
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: takes only global buffers
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"scratch", tensor<8xf32>>):
  "npu_tile.grid"() ({
    %b = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<8xf32>>
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: cannot allocate global memory
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"global", tensor<8xf32>>):
  "npu_tile.grid"() ({
    %b = "npu_tile.alloc"() : () -> !npu_tile.buffer<"global", tensor<8xf32>>
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: must be directly inside the grid
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"global", tensor<8xf32>>):
  "npu_tile.grid"() ({
    "npu_tile.loop"() ({
      %b = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<8xf32>>
    }) {extents = [2]} : () -> ()
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: index 5*d0 + d1 passes the end of a dim of 8
"npu_tile.kernel"() ({
^bb0(%x: !npu_tile.buffer<"global", tensor<8xf32>>):
  "npu_tile.grid"() ({
    "npu_tile.map"(%x) ({
      %0 = arith.constant 1.0 : f32
      "npu.yield"(%0) : (f32) -> ()
    }) {parallel = [5], at = affine_map<(d0, d1) -> (d0 * 5 + d1)>} : (!npu_tile.buffer<"global", tensor<8xf32>>) -> ()
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: must keep each of several states in a buffer of its own
!global = !npu_tile.buffer<"global", tensor<f32>>
"npu_tile.kernel"() ({
^bb0(%x: !global):
  "npu_tile.grid"() ({
    "npu_tile.reduce"(%x) ({
      %0 = arith.constant 1.0 : f32
      "npu.yield"(%0, %0) : (f32, f32) -> ()
    }) {combiner = "scaled_sum", reduced = [4]} : (!global) -> ()
  }) {extents = []} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: must be directly inside a loop, and step evenly with it
!global = !npu_tile.buffer<"global", tensor<i32>>
"npu_tile.kernel"() ({
^bb0(%x: !global):
  "npu_tile.grid"() ({
    "npu_tile.bound"(%x) {value = affine_map<(d0) -> (d0)>, at = [[]]} : (!global) -> ()
  }) {extents = [2]} : () -> ()
}) {sym_name = "k"} : () -> ()

// -----

// CHECK: must read integers from a global buffer
!global = !npu_tile.buffer<"global", tensor<f32>>
"npu_tile.kernel"() ({
^bb0(%x: !global):
  "npu_tile.grid"() ({
    "npu_tile.loop"() ({
      "npu_tile.bound"(%x) {value = affine_map<(d0) -> (d0)>, at = [[]]} : (!global) -> ()
    }) {extents = [2]} : () -> ()
  }) {extents = []} : () -> ()
}) {sym_name = "k"} : () -> ()
