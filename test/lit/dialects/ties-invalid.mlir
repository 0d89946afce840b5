// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: can be tied to only one tensor
func.func @f(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %new = "npu.map"(%x, %y) ({
    %0 = arith.constant 0.0 : f32
    "npu.yield"(%0) : (f32) -> ()
  }) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK: must have the element type and the number of elements of what it is tied to
func.func @f(%x: tensor<4xf32>) -> tensor<8xf32> {
  %new = "npu.map"(%x) ({
    %0 = arith.constant 0.0 : f32
    "npu.yield"(%0) : (f32) -> ()
  }) : (tensor<4xf32>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK: cannot hold a check when it is tied
func.func @f(%x: tensor<8xi1>) -> tensor<8xi1> {
  %new = "npu.map"(%x) ({
    %0 = "npu.read"(%x) : (tensor<8xi1>) -> i1
    %1 = "npu.check"(%0) {message = "false"} : (i1) -> i1
    "npu.yield"(%1) : (i1) -> ()
  }) : (tensor<8xi1>) -> tensor<8xi1>
  return %new : tensor<8xi1>
}

// -----

// CHECK: only a map or a scatter can be tied
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %new = "npu.reduce"(%x) ({
    %0 = arith.constant 1.0 : f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [4]} : (tensor<8xf32>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK: must start from what it is tied to
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %new = "npu.scatter"(%x) ({
    %0 = arith.constant 0.0 : f32
    %1 = arith.constant 3 : i32
    "npu.position"(%1) : (i32) -> ()
    "npu.yield"(%0, %0) : (f32, f32) -> ()
  }) {combiner = "set", along = [0]} : (tensor<8xf32>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK: may read what it is tied to only where each point writes
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %new = "npu.map"(%x) ({
    %0 = "npu.read"(%x) {at = affine_map<(d0) -> (7 - d0)>} : (tensor<8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : (tensor<8xf32>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK: is tied to a tensor that is used after it
func.func @f(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %new = "npu.map"(%x) ({
    %0 = arith.constant 0.0 : f32
    "npu.yield"(%0) : (f32) -> ()
  }) : (tensor<8xf32>) -> tensor<8xf32>
  %old = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<8xf32>
  return %new, %old : tensor<8xf32>, tensor<8xf32>
}

// -----

// CHECK: must keep the element type and lie inside its source
func.func @f(%x: tensor<8xf32>) -> tensor<4xf32> {
  %part = "npu.part"(%x) {offset = [5]} : (tensor<8xf32>) -> tensor<4xf32>
  return %part : tensor<4xf32>
}

// -----

// CHECK: can resume only in a tied buffer
!buffer = !npu_tile.buffer<"global", tensor<8xf32>>
"npu_tile.kernel"() ({
^bb0(%x: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.scatter"(%x) ({
      %0 = arith.constant 0.0 : f32
      %1 = arith.constant 3 : i32
      "npu.position"(%1) : (i32) -> ()
      "npu.yield"(%0, %0) : (f32, f32) -> ()
    }) {combiner = "set", along = [0], parallel = [1],
        at = [0], resume} : (!buffer) -> ()
  }) {extents = []} : () -> ()
}) {sym_name = "f"} : () -> ()
