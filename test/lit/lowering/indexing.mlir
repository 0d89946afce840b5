// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// Each index is checked once, and not once for each element of its row.
// CHECK-LABEL: func.func @index_select
// CHECK: "npu.check"({{.*}}) {message = "index_select: index out of range for a dimension of size 10"}
// CHECK: -> tensor<3xi32>
// CHECK-NOT: "npu.check"
// CHECK: "npu.read"(%arg0, %{{.*}})
func.func @index_select(%x: !torch.vtensor<[10,8],f32>, %index: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,8],f32> {
  %dim = torch.constant.int 0
  %y = torch.aten.index_select %x, %dim, %index : !torch.vtensor<[10,8],f32>, !torch.int, !torch.vtensor<[3],si64> -> !torch.vtensor<[3,8],f32>
  return %y : !torch.vtensor<[3,8],f32>
}
