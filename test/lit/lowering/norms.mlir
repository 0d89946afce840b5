// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// What is computed once for each row, the division and the root, is in stages of one column.
// CHECK-LABEL: func.func @layer_norm
// CHECK: combiner = "sum"{{.*}} -> tensor<4xf32>
// CHECK: arith.divf
// CHECK: -> tensor<4x1xf32>
// CHECK: combiner = "spread"{{.*}} -> tensor<4xf32>
// CHECK: math.sqrt
// CHECK: -> tensor<4x1xf32>
// CHECK-NOT: arith.divf
// CHECK: -> tensor<4x96xf32
func.func @layer_norm(%x: !torch.vtensor<[4,96],f32>) -> !torch.vtensor<[4,96],f32> {
  %none = torch.constant.none
  %length = torch.constant.int 96
  %eps = torch.constant.float 1.0e-05
  %shape = torch.prim.ListConstruct %length : (!torch.int) -> !torch.list<int>
  %y, %mean, %rstd = torch.aten.native_layer_norm %x, %shape, %none, %none, %eps : !torch.vtensor<[4,96],f32>, !torch.list<int>, !torch.none, !torch.none, !torch.float -> !torch.vtensor<[4,96],f32>, !torch.vtensor<[4,1],f32>, !torch.vtensor<[4,1],f32>
  return %y : !torch.vtensor<[4,96],f32>
}
