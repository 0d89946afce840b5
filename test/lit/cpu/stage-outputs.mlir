// RUN: npucc-opt %s --tile --stage-outputs=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --tile --stage-outputs=target=x86-64-v3 --vectorize=target=x86-64-v3 | FileCheck %s --check-prefix=CODE

// Rows of 999 start anywhere in a line, so they are written one at a time and then copied out.
// CHECK: npu_tile.alloc{{.*}}1x999xf32
// CHECK: npu_tile.loop
// CHECK-COUNT-2: npu_tile.map
// CHECK: sym_name = "odd_rows"
// CODE-LABEL: llvm.func @odd_rows
// CODE: llvm.intr.prefetch
// CODE: llvm.store {{.*}}alignment = 64{{.*}}nontemporal
// CODE-COUNT-2: llvm.intr.memcpy
// CODE: llvm.fence
func.func @odd_rows(%x: tensor<8000x999xf32>) -> tensor<8000x999xf32> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<8000x999xf32>) -> f32
    %1 = arith.negf %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) {tiles = [8, 0]} : () -> tensor<8000x999xf32>
  return %y : tensor<8000x999xf32>
}

// CHECK-NOT: npu_tile.alloc
// CHECK: sym_name = "whole_vectors"
// CODE-LABEL: llvm.func @whole_vectors
// CODE: nontemporal
// CODE-NOT: memcpy
func.func @whole_vectors(%x: tensor<8000x1000xf32>) -> tensor<8000x1000xf32> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<8000x1000xf32>) -> f32
    %1 = arith.negf %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) {tiles = [8, 0]} : () -> tensor<8000x1000xf32>
  return %y : tensor<8000x1000xf32>
}

// CHECK-NOT: npu_tile.alloc
// CHECK: sym_name = "cached"
// CODE-LABEL: llvm.func @cached
// CODE-NOT: nontemporal
func.func @cached(%x: tensor<800x999xf32>) -> tensor<800x999xf32> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<800x999xf32>) -> f32
    %1 = arith.negf %0 : f32
    "npu.yield"(%1) : (f32) -> ()
  }) {tiles = [8, 0]} : () -> tensor<800x999xf32>
  return %y : tensor<800x999xf32>
}
