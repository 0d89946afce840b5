// RUN: npucc-opt %s --compile-to-kernels | npucc-opt --canonicalize --cse | FileCheck %s

// A result with no elements needs no launch.
// CHECK: %[[Y:.*]] = "npu.empty"() : () -> tensor<2x0xf32
// CHECK-NEXT: return %[[Y]]
!x = !torch.vtensor<[2,0],f32>
func.func @main(%x: !x) -> !x {
  %y = torch.aten.relu %x : !x -> !x
  return %y : !x
}
