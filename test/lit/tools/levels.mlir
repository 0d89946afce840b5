// RUN: not npucc-opt %s --simplify 2>&1 | FileCheck %s --check-prefix=TORCH
// RUN: not npucc-opt %s --torch-to-npu --vectorize 2>&1 | FileCheck %s --check-prefix=GRAPH
// RUN: not npucc-opt %s --compile-to-kernels --torch-to-npu 2>&1 | FileCheck %s --check-prefix=KERNELS
// RUN: not npucc-opt %s --compile-to-tiles --tile 2>&1 | FileCheck %s --check-prefix=TILES
// RUN: not npucc-opt %s --compile-to-target --emit-hivm 2>&1 | FileCheck %s --check-prefix=LLVM

// TORCH: --simplify takes a graph before fusion (from --torch-to-npu), not the torch dialect
// GRAPH: --vectorize takes tile kernels (from --tile), not a graph before fusion
// KERNELS: --torch-to-npu takes the torch dialect, not fused kernels
// TILES: --tile takes fused kernels (from --fuse), not tile kernels
// LLVM: --emit-hivm takes the ascend dialect (from --legalize), not the llvm dialect
!x = !torch.vtensor<[8],f32>
func.func @main(%x: !x) -> !x {
  %y = torch.aten.relu %x : !x -> !x
  return %y : !x
}
