// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// Rows and then columns, with the padding as a condition. Unused indices leave nothing behind.
// CHECK-LABEL: func.func @max_pool
// CHECK: {at = affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 - 1, d2)>
// CHECK: combiner = "max"{{.*}} where = affine_map<(d0, d1, d2, d3) -> (d1 * 2 + d3 - 1)>{{.*}} -> tensor<5x4x8xf32>
// CHECK: combiner = "max"{{.*}} -> tensor<5x4x4xf32
// CHECK-NOT: {{i32|i64}}
// CHECK: return
func.func @max_pool(%x: !torch.vtensor<[5,8,8],f32>) -> !torch.vtensor<[5,4,4],f32> {
  %false = torch.constant.bool false
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %three = torch.constant.int 3
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %stride = torch.prim.ListConstruct %two : (!torch.int) -> !torch.list<int>
  %size = torch.prim.ListConstruct %three : (!torch.int) -> !torch.list<int>
  %y, %indices = torch.aten.max_pool2d_with_indices %x, %size, %stride, %ones, %ones, %false : !torch.vtensor<[5,8,8],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !torch.vtensor<[5,4,4],f32>, !torch.vtensor<[5,4,4],si64>
  return %y : !torch.vtensor<[5,4,4],f32>
}

// Windows that cover their dimensions are one plain reduction.
// CHECK-LABEL: func.func @global_pool
// CHECK: {combiner = "sum", reduced = [7, 7]} : () -> tensor<5xf32>
// CHECK-NOT: "npu.reduce"
func.func @global_pool(%x: !torch.vtensor<[5,7,7],f32>) -> !torch.vtensor<[5,1,1],f32> {
  %one = torch.constant.int 1
  %size = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten._adaptive_avg_pool2d %x, %size : !torch.vtensor<[5,7,7],f32>, !torch.list<int> -> !torch.vtensor<[5,1,1],f32>
  return %y : !torch.vtensor<[5,1,1],f32>
}
