// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// The best of each group, a sort of those, and a sort of the four groups that it picks.
// CHECK-LABEL: func.func @top_4
// CHECK: combiner = "min", reduced = [32]
// CHECK: "npu.sort"
// CHECK: along = [0, 1]{{.*}} -> tensor<2x128xi32>
// CHECK: lookups = [0]
// CHECK: "npu.sort"
// CHECK: along = [0, 1]{{.*}} -> tensor<2x128xi32>
func.func @top_4(%x: !torch.vtensor<[4096],f32>) -> !torch.vtensor<[4],si64> {
  %k = torch.constant.int 4
  %dim = torch.constant.int 0
  %true = torch.constant.bool true
  %values, %places = torch.aten.topk %x, %k, %dim, %true, %true
    : !torch.vtensor<[4096],f32>, !torch.int, !torch.int, !torch.bool, !torch.bool
    -> !torch.vtensor<[4],f32>, !torch.vtensor<[4],si64>
  return %places : !torch.vtensor<[4],si64>
}
