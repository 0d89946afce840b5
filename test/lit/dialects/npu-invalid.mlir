// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: must yield 1 values, not 2
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0, %0) : (f32, f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: must yield int32 for a result of int32
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xi32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xi32>
  return %y : tensor<4x8xi32>
}

// -----

// CHECK: must accumulate in float32; a map can narrow the result
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf16> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = [8]} : () -> tensor<4xf16>
  return %y : tensor<4xf16>
}

// -----

// CHECK: cannot have reduced axes
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {reduced = [2]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: only a scatter can combine with 'set'
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "set", reduced = [8]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: only a reduce of floats can combine with 'spread'
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.scan"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "spread", along = [1]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: 'mode' is not a valid Combiner
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "mode", reduced = [8]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: 'along' must name dims of the result
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.scan"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", along = [2]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: must run along exactly one dim
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.scan"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum"} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: needs one tile size for each axis
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {tiles = [2]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: only the initial value may use the axes in 'along'
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.scatter"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    %p = arith.constant 0 : i32
    "npu.position"(%p) : (i32) -> ()
    "npu.yield"(%0, %0) : (f32, f32) -> ()
  }) {combiner = "set", along = [1], reduced = [2]} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: only a map, a reduce or a contract can leave points out
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.scan"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {along = [1], combiner = "sum", where = affine_map<(d0, d1) -> (d0 - 1)>} : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: has 1 indices for a tensor of rank 2
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) {at = [0]} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: index d1 + 1 passes the end of a dim of 8 without a guard
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1 + 1)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: axis d2 is not in scope
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: size s0 is not in the module's npu.sizes
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "sum", reduced = affine_map<()[s0] -> (s0)>} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: a dynamic tensor needs a shape in its encoding
func.func @f(%x: tensor<4x8xf32>) -> tensor<?x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// -----

// CHECK: a tensor's shape and strides need one entry for each dim
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32, [1]> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xf32, [1]>
  return %y : tensor<4x8xf32, [1]>
}

// -----

// CHECK: f32 is not a ranked tensor
func.func @f(%x: tensor<4x8xf32>) -> f32 {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> f32
  return %y : f32
}

// -----

// CHECK: i4 is not an element type
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xi4> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> tensor<4x8xi4>
  return %y : tensor<4x8xi4>
}

// -----

// CHECK: scalars cannot be float16: compute in float32
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = arith.constant 1.0 : f16
    "npu.yield"(%0) : (f16) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: reading float32 does not give int32
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xi32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> i32
    "npu.yield"(%0) : (i32) -> ()
  }) : () -> tensor<4x8xi32>
  return %y : tensor<4x8xi32>
}

// -----

// CHECK: 'math.cbrt' is not one of the scalar ops that a body may hold
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    %1 = math.cbrt %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: a body may use only constants, and the tensors of reads, from outside
func.func @f(%x: f32) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    "npu.yield"(%x) : (f32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: a body cannot hold 'arith.addui_extended'
func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "npu.map"() ({
    %0 = arith.constant 1 : i32
    %1, %2 = arith.addui_extended %0, %0 : i32, i1
    "npu.yield"(%1) : (i32) -> ()
  }) : () -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK: must keep the element type and the number of elements
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.view"(%x) : (tensor<4x8xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: 'loop' must be one of its axes and a step
func.func @f() -> tensor<4xi1> {
  %y = "npu.map"() ({
    %0 = arith.constant true
    "npu.yield"(%0) : (i1) -> ()
  }) {loop = [1, 2]} : () -> tensor<4xi1>
  return %y : tensor<4xi1>
}

// -----

// CHECK: "four" is not a list of integers
func.func @f() -> tensor<4xi1> {
  %y = "npu.map"() ({
    %0 = arith.constant true
    "npu.yield"(%0) : (i1) -> ()
  }) {tiles = "four"} : () -> tensor<4xi1>
  return %y : tensor<4xi1>
}

// -----

// CHECK: the result of a check must be used
func.func @f() -> tensor<4xi1> {
  %y = "npu.map"() ({
    %0 = arith.constant true
    %1 = "npu.check"(%0) {message = "lost"} : (i1) -> i1
    "npu.yield"(%0) : (i1) -> ()
  }) : () -> tensor<4xi1>
  return %y : tensor<4xi1>
}

// -----

// CHECK: 'npu.empty' op must have no elements
func.func @f() -> tensor<4xf32> {
  %y = "npu.empty"() : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: only a scan of floats can combine with 'log_sum'
func.func @f(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "log_sum", reduced = [8]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}
