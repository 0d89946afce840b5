// RUN: npucc-opt %s --double-buffer=target=ascend910b | FileCheck %s

!tile = memref<64xf32, "ub">
!row = memref<20000xf32, "ub">

// CHECK-LABEL: func.func @marks
// CHECK-NOT: ascend.double_buffer
// CHECK: scf.for
// CHECK-NEXT: %[[IN:.*]] = memref.alloc()
// CHECK-NEXT: "ascend.double_buffer"(%[[IN]])
// CHECK: memref.alloc()
// CHECK-NEXT: "ascend.binary"
// CHECK-NEXT: %[[OUT:.*]] = memref.alloc()
// CHECK-NEXT: "ascend.double_buffer"(%[[OUT]])
// CHECK-NOT: ascend.double_buffer
func.func @marks(%x: memref<64xf32, "gm">, %long: memref<20000xf32, "gm">, %zero: index, %n: index) {
  %weights = memref.alloc() : !tile
  "ascend.load"(%x, %zero, %weights) : (memref<64xf32, "gm">, index, !tile) -> ()
  scf.for %i = %zero to %n step %n {
    %in = memref.alloc() : !tile
    "ascend.load"(%x, %zero, %in) : (memref<64xf32, "gm">, index, !tile) -> ()
    %between = memref.alloc() : !tile
    "ascend.binary"(%in, %weights, %between) {function = "mul"} : (!tile, !tile, !tile) -> ()
    %out = memref.alloc() : !tile
    "ascend.unary"(%between, %out) {function = "exp"} : (!tile, !tile) -> ()
    "ascend.store"(%out, %x) : (!tile, memref<64xf32, "gm">) -> ()
    %row = memref.alloc() : !row
    "ascend.load"(%long, %zero, %row) : (memref<20000xf32, "gm">, index, !row) -> ()
  }
  return
}
