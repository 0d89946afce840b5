// RUN: not npucc-opt %s --split-input-file --compile-to-tiles 2>&1 | FileCheck %s

// CHECK: @f holds 'arith.addf', which is not in the npu dialect
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: @plain is called, but is not a kernel
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @plain(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func @plain(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
