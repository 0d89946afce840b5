// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// Views make no stage of their own.
// CHECK-LABEL: func.func @through_views
// CHECK: "npu.map"
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1) -> (d0 + d1 * 4)>}
// CHECK-NOT: "npu.map"
func.func @through_views(%x: !torch.vtensor<[12],f32>) -> !torch.vtensor<[4,3],f32> {
  %three = torch.constant.int 3
  %four = torch.constant.int 4
  %shape = torch.prim.ListConstruct %three, %four : (!torch.int, !torch.int) -> !torch.list<int>
  %rows = torch.aten.view %x, %shape : !torch.vtensor<[12],f32>, !torch.list<int> -> !torch.vtensor<[3,4],f32>
  %turned = torch.aten.t %rows : !torch.vtensor<[3,4],f32> -> !torch.vtensor<[4,3],f32>
  %y = torch.aten.neg %turned : !torch.vtensor<[4,3],f32> -> !torch.vtensor<[4,3],f32>
  return %y : !torch.vtensor<[4,3],f32>
}

// Every result is a fresh tensor.
// CHECK-LABEL: func.func @returns_its_input_twice
// CHECK: %[[FIRST:.*]] = "npu.map"
// CHECK: %[[SECOND:.*]] = "npu.map"
// CHECK: return %[[FIRST]], %[[SECOND]]
func.func @returns_its_input_twice(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  return %x, %x : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}
