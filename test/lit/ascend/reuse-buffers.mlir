// RUN: npucc-opt %s --reuse-buffers | FileCheck %s

!tile = memref<64xf32, "ub">
!places = memref<64xi32, "ub">

// CHECK-LABEL: func.func @in_place
// CHECK-NEXT: %[[A:.*]] = memref.alloc()
// CHECK-NEXT: "ascend.unary"(%arg0, %[[A]])
// CHECK-NEXT: "ascend.unary"(%[[A]], %[[A]])
func.func @in_place(%x: !tile) {
  %a = memref.alloc() : !tile
  "ascend.unary"(%x, %a) {function = "exp"} : (!tile, !tile) -> ()
  %b = memref.alloc() : !tile
  "ascend.unary"(%a, %b) {function = "sqrt"} : (!tile, !tile) -> ()
  return
}

// A gather may read any element at any time, so it cannot overwrite its source.
// CHECK-LABEL: func.func @not_in_place
// CHECK-COUNT-2: memref.alloc()
func.func @not_in_place(%x: !tile, %at: !places) {
  %a = memref.alloc() : !tile
  "ascend.unary"(%x, %a) {function = "exp"} : (!tile, !tile) -> ()
  %b = memref.alloc() : !tile
  "ascend.gather"(%a, %at, %b) : (!tile, !places, !tile) -> ()
  return
}

// The next turn of the loop reads %a again.
// CHECK-LABEL: func.func @alive_in_a_loop
// CHECK-COUNT-2: memref.alloc()
func.func @alive_in_a_loop(%x: !tile, %n: index) {
  %a = memref.alloc() : !tile
  "ascend.unary"(%x, %a) {function = "exp"} : (!tile, !tile) -> ()
  scf.for %i = %n to %n step %n {
    %b = memref.alloc() : !tile
    "ascend.unary"(%a, %b) {function = "sqrt"} : (!tile, !tile) -> ()
  }
  return
}
