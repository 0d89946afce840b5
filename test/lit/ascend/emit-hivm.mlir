// RUN: npucc-opt %s --emit-hivm | FileCheck %s

!matrix = memref<4x8xf32, "ub">
!column = memref<4x1xf32, "ub">

// CHECK: func.func @centre(%{{.*}}: memref<4x8xf32, #hivm.address_space<gm>>
// CHECK-SAME: hacc.entry
// CHECK-SAME: #hivm.func_core_type<AIV>
// CHECK-NEXT: "hivm.hir.pipe_barrier"() {pipe = #hivm.pipe<PIPE_ALL>}
// CHECK-NEXT: "hivm.hir.get_block_idx"()
// CHECK-NEXT: memref.alloc() : memref<4x8xf32, #hivm.address_space<ub>>
// CHECK-NEXT: "annotation.mark"({{.*}}) {hivm.multi_buffer = 2 : i32}
// CHECK-NEXT: "hivm.hir.load"
// CHECK-NEXT: memref.alloc()
// CHECK-NEXT: "hivm.hir.vreduce"({{.*}}) {arith = #hivm.reduce_op<max>, {{.*}} reduce_dims = array<i64: 1>}
// CHECK-NEXT: "hivm.hir.vsub"({{.*}}) {broadcast = array<i64: 1>
// CHECK-NEXT: "hivm.hir.store"
// CHECK-NEXT: return
func.func @centre(%x: memref<4x8xf32, "gm">, %zero: index) attributes {ascend.core_type = "vector"} {
  "ascend.barrier"() : () -> ()
  %core = "ascend.core_id"() : () -> i64
  %tile = memref.alloc() : !matrix
  "ascend.double_buffer"(%tile) : (!matrix) -> ()
  "ascend.load"(%x, %zero, %tile) : (memref<4x8xf32, "gm">, index, !matrix) -> ()
  %top = memref.alloc() : !column
  "ascend.reduce"(%tile, %top) {function = "max", dim = 1} : (!matrix, !column) -> ()
  "ascend.binary"(%tile, %top, %tile) {function = "sub"} : (!matrix, !column, !matrix) -> ()
  "ascend.store"(%tile, %x) : (!matrix, memref<4x8xf32, "gm">) -> ()
  return
}
