// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// The transposed weight of a linear layer is read where it lies.
// CHECK-LABEL: func.func @linear
// CHECK: "npu.contract"
// CHECK-NEXT: "npu.read"(%arg0) {at = affine_map<(d0, d1, d2) -> (d0, d2)>}
// CHECK-NEXT: "npu.read"(%arg1) {at = affine_map<(d0, d1, d2) -> (d1, d2)>}
// CHECK: reduced = [8]
// CHECK-NEXT: return
func.func @linear(%x: !torch.vtensor<[2,8],f32>, %weight: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[2,4],f32> {
  %turned = torch.aten.t %weight : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[8,4],f32>
  %y = torch.aten.mm %x, %turned : !torch.vtensor<[2,8],f32>, !torch.vtensor<[8,4],f32> -> !torch.vtensor<[2,4],f32>
  return %y : !torch.vtensor<[2,4],f32>
}
