// RUN: not npucc-opt %s --split-input-file --torch-to-npu 2>&1 | FileCheck %s

// CHECK: aten.i0 has no lowering
func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.operator "torch.aten.i0"(%x) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}

// -----

// CHECK: !torch.vtensor<[?],f32> is not a tensor of a known shape and a supported dtype
func.func @main(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  return %x : !torch.vtensor<[?],f32>
}
