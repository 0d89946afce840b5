// RUN: npucc-opt %s --load-ahead | FileCheck %s

!all = memref<4096xf32, "gm">
!part = memref<64xf32, strided<[1], offset: ?>, "gm">
!tile = memref<64xf32, "ub">

// CHECK-LABEL: func.func @ahead
// CHECK: %[[TILE:.*]] = memref.alloc()
// CHECK: scf.if
// CHECK-NEXT: offset: [%arg2]
// CHECK-NEXT: "ascend.load"({{.*}}, %[[TILE]])
// CHECK: scf.for %[[I:.*]] = %arg2
// CHECK-NOT: ascend.load
// CHECK: "ascend.unary"(%[[TILE]],
// CHECK-NEXT: %[[NEXT:.*]] = arith.addi %[[I]], %arg3
// CHECK: scf.if
// CHECK-NEXT: offset: [%[[NEXT]]]
// CHECK-NEXT: "ascend.load"({{.*}}, %[[TILE]])
// CHECK: memref.load
func.func @ahead(%x: !all, %e: !tile, %zero: index, %n: index) {
  scf.for %i = %zero to %n step %n {
    %tile = memref.alloc() : !tile
    %part = memref.reinterpret_cast %x to offset: [%i], sizes: [64], strides: [1] : !all to !part
    "ascend.load"(%part, %zero, %tile) : (!part, index, !tile) -> ()
    "ascend.unary"(%tile, %e) {function = "exp"} : (!tile, !tile) -> ()
    %first = memref.load %e[%zero] : !tile
  }
  return
}

// The next turn may read what this one stores.
// CHECK-LABEL: func.func @written
// CHECK-NOT: scf.if
func.func @written(%x: !all, %e: !tile, %zero: index, %n: index) {
  scf.for %i = %zero to %n step %n {
    %tile = memref.alloc() : !tile
    %part = memref.reinterpret_cast %x to offset: [%i], sizes: [64], strides: [1] : !all to !part
    "ascend.load"(%part, %zero, %tile) : (!part, index, !tile) -> ()
    "ascend.unary"(%tile, %e) {function = "exp"} : (!tile, !tile) -> ()
    %first = memref.load %e[%zero] : !tile
    "ascend.store"(%e, %part) : (!tile, !part) -> ()
  }
  return
}
