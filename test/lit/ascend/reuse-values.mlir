// RUN: npucc-opt %s --reuse-values=target=ascend910b | FileCheck %s

!tile = memref<64xf32, "ub">
!long = memref<20000xf32, "ub">
!part = memref<64xf32, strided<[1], offset: ?>, "ub">

// CHECK-LABEL: func.func @once
// CHECK: "ascend.unary"(%arg0, %[[A:.*]]) {function = "exp"}
// CHECK-NEXT: "ascend.binary"(%[[A]], %[[A]], %arg0)
// The operand has changed by now.
// CHECK: "ascend.unary"(%arg0, %{{.*}}) {function = "exp"}
func.func @once(%x: !tile) {
  %a = memref.alloc() : !tile
  "ascend.unary"(%x, %a) {function = "exp"} : (!tile, !tile) -> ()
  %b = memref.alloc() : !tile
  "ascend.unary"(%x, %b) {function = "exp"} : (!tile, !tile) -> ()
  "ascend.binary"(%a, %b, %x) {function = "add"} : (!tile, !tile, !tile) -> ()
  %c = memref.alloc() : !tile
  "ascend.unary"(%x, %c) {function = "exp"} : (!tile, !tile) -> ()
  return
}

// What the loop changes stays in it, and so does what is too large to keep.
// CHECK-LABEL: func.func @before_the_loop
// CHECK: function = "exp"
// CHECK: scf.for
// CHECK: function = "sqrt"
// CHECK: function = "ln"
func.func @before_the_loop(%w: !tile, %total: !tile, %row: !long, %sum: !long, %n: index) {
  scf.for %i = %n to %n step %n {
    %a = memref.alloc() : !tile
    "ascend.unary"(%w, %a) {function = "exp"} : (!tile, !tile) -> ()
    %b = memref.alloc() : !tile
    "ascend.unary"(%total, %b) {function = "sqrt"} : (!tile, !tile) -> ()
    "ascend.binary"(%a, %b, %total) {function = "add"} : (!tile, !tile, !tile) -> ()
    %c = memref.alloc() : !long
    "ascend.unary"(%row, %c) {function = "ln"} : (!long, !long) -> ()
    "ascend.binary"(%sum, %c, %sum) {function = "add"} : (!long, !long, !long) -> ()
  }
  return
}

// CHECK-LABEL: func.func @out_of_a_half
// CHECK: "ascend.each_half"
// CHECK-NEXT: ^bb0
// CHECK-NEXT: function = "exp"
// CHECK: scf.for
func.func @out_of_a_half(%w: !tile, %total: !tile, %n: index) attributes {ascend.core_type = "mix"} {
  scf.for %i = %n to %n step %n {
    "ascend.each_half"() ({ ^bb0(%half: index):
      %a = memref.alloc() : !tile
      "ascend.unary"(%w, %a) {function = "exp"} : (!tile, !tile) -> ()
      "ascend.binary"(%total, %a, %total) {function = "add"} : (!tile, !tile, !tile) -> ()
    }) : () -> ()
  }
  return
}

// CHECK-LABEL: func.func @into_place
// CHECK-NEXT: "ascend.binary"(%arg0, %arg1, %arg0)
// CHECK-NEXT: return
func.func @into_place(%total: !tile, %x: !tile) {
  %a = memref.alloc() : !tile
  "ascend.binary"(%total, %x, %a) {function = "add"} : (!tile, !tile, !tile) -> ()
  "ascend.copy"(%a, %total) : (!tile, !tile) -> ()
  return
}

// CHECK-LABEL: func.func @of_its_half
// CHECK: scf.for
// CHECK: arith.muli
// CHECK: function = "exp"
func.func @of_its_half(%w: !long, %total: !tile, %n: index) attributes {ascend.core_type = "mix"} {
  scf.for %i = %n to %n step %n {
    "ascend.each_half"() ({ ^bb0(%half: index):
      %at = arith.muli %half, %n : index
      %own = memref.reinterpret_cast %w to offset: [%at], sizes: [64], strides: [1] : !long to !part
      %a = memref.alloc() : !tile
      "ascend.unary"(%own, %a) {function = "exp"} : (!part, !tile) -> ()
      "ascend.binary"(%total, %a, %total) {function = "add"} : (!tile, !tile, !tile) -> ()
    }) : () -> ()
  }
  return
}
