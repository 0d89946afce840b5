// RUN: npucc-opt %s --compile-to-kernels=target=ascend910b | FileCheck %s --check-prefix=KERNELS
// RUN: npucc-opt %s --compile-to-tiles=target=x86-64-v3 | FileCheck %s --check-prefix=TILES
// RUN: npucc-opt %s --compile-to-target=target=x86-64-v3 | FileCheck %s --check-prefix=VECTORS
// RUN: npucc-opt %s --compile-to-target=target=ascend910b --emit-hivm | FileCheck %s --check-prefix=HIVM

// A pipeline can also start where an earlier one ended, and MLIR's own passes can come between.
// RUN: npucc-opt %s --compile-to-kernels=target=x86-64-v3 --canonicalize --cse \
// RUN:   | npucc-opt --compile-to-tiles=target=x86-64-v3 --canonicalize --cse \
// RUN:   | npucc-opt --vectorize=target=x86-64-v3 | FileCheck %s --check-prefix=VECTORS

// KERNELS: call @mm_0
// KERNELS: func.func @mm_0{{.*}}npu.shared
// KERNELS-NEXT: "npu.contract"
// KERNELS: math.erf

// TILES: "npu_tile.contract"
// TILES-NOT: math.erf
// TILES: sym_name = "mm_0"

// VECTORS: llvm.func @mm_0
// VECTORS: math.fma {{.*}} : vector<8xf32>
// VECTORS: llvm.store {{.*}} : vector<8xf32>

// HIVM: func.func @mm_0
// HIVM: "hivm.hir.nd2nz"
// HIVM: "hivm.hir.mmadL1"
// HIVM: "hivm.hir.fixpipe"
// HIVM: "hivm.hir.vmul"
// HIVM: "hivm.hir.store"
!x = !torch.vtensor<[64,128],f32>
!w = !torch.vtensor<[128,96],f32>
!y = !torch.vtensor<[64,96],f32>
func.func @main(%x: !x, %w: !w) -> !y {
  %exact = torch.constant.str "none"
  %h = torch.aten.mm %x, %w : !x, !w -> !y
  %y = torch.aten.gelu %h, %exact : !y, !torch.str -> !y
  return %y : !y
}
