// RUN: not npucc-opt %s --split-input-file --cut-pieces 2>&1 | FileCheck %s

// CHECK: in @f, what control flow takes or yields must each come from a stage of its own
func.func @f(%p: tensor<i1>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %test = tensor.extract %p[] : tensor<i1>
  %y = scf.if %test -> tensor<4xf32> {
    scf.yield %x : tensor<4xf32>
  } else {
    scf.yield %x : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}

// -----

// CHECK: a loop's test must pass on what it carries unchanged
func.func @f(%p: tensor<i1>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %y = scf.while (%carried = %x) : (tensor<4xf32>) -> tensor<4xf32> {
    %test = tensor.extract %p[] : tensor<i1>
    scf.condition(%test) %x : tensor<4xf32>
  } do {
  ^bb0(%carried: tensor<4xf32>):
    scf.yield %carried : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}
