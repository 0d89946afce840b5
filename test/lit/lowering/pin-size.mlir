// RUN: npucc-opt %s --pin-size=number=1 --torch-to-npu | FileCheck %s

// CHECK: npu.sizes = [array<i64: 5>, array<i64: 1, 1, 1>]
// CHECK: func.func @sum(%arg0: tensor<?x1xf32
module attributes {npu.sizes = [array<i64: 5>, array<i64: 7>]} {
  func.func @sum(%x: !torch.vtensor<[?,?],f32> {npu.type = tensor<?x?xf32, {shape = affine_map<()[s0, s1] -> (s0, s1)>}>}) -> !torch.vtensor<[],f32> {
    %none = torch.constant.none
    %y = torch.aten.sum %x, %none : !torch.vtensor<[?,?],f32>, !torch.none -> !torch.vtensor<[],f32>
    return %y : !torch.vtensor<[],f32>
  }
}
