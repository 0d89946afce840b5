// y = the sum over j of exp(q @ k[j].T) @ v[j], and totals = the sum over j of the exponentials.
// Each of two blocks takes 32 rows of q. Scores and weights cross between cores in workspaces.
!Q = memref<2048xf16, "gm">
!KV = memref<3072xf16, "gm">
!Y = memref<2048xf32, "gm">
!Halves = memref<32x32xf16, strided<[32, 1], offset: ?>, "gm">
!Floats = memref<32x32xf32, strided<[32, 1], offset: ?>, "gm">
!HalfRows = memref<512xf16, strided<[1], offset: ?>, "gm">
!FloatRows = memref<512xf32, strided<[1], offset: ?>, "gm">
!Tile = memref<32x32xf16, "l1">
!Sums = memref<32x32xf32, "l0c">
!Wide = memref<512xf32, "ub">
!Narrow = memref<512xf16, "ub">
func.func @npucc_kernel(%q: !Q, %k: !KV, %v: !KV, %y: !Y, %totals: !Y, %scores: !Y, %weights: !Q) attributes {ascend.core_type = "mix"} {
  %true = arith.constant true
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %c512 = arith.constant 512 : index
  %c1024 = arith.constant 1024 : index
  %c3072 = arith.constant 3072 : index
  %id = "ascend.core_id"() : () -> i64
  %block = arith.index_cast %id : i64 to index
  %tile = arith.muli %block, %c1024 : index
  %slot = arith.muli %block, %c1024 : index
  %q_rows = memref.reinterpret_cast %q to offset: [%tile], sizes: [32, 32], strides: [32, 1] : !Q to !Halves
  %q1 = memref.alloc() : !Tile
  "ascend.load_matrix"(%q_rows, %q1) : (!Halves, !Tile) -> ()
  %out = memref.alloc() : !Sums
  %total = memref.alloc() : !Wide
  "ascend.each_half"() ({ ^bb0(%half: index):
    "ascend.broadcast"(%zero, %total) : (f32, !Wide) -> ()
  }) : () -> ()
  scf.for %j = %c0 to %c3072 step %c1024 {
    %k_rows = memref.reinterpret_cast %k to offset: [%j], sizes: [32, 32], strides: [32, 1] : !KV to !Halves
    %k1 = memref.alloc() : !Tile
    "ascend.load_matrix"(%k_rows, %k1) : (!Halves, !Tile) -> ()
    %s = memref.alloc() : !Sums
    "ascend.matmul"(%q1, %k1, %true, %c32, %c32, %c32, %s) {transposed = [false, true]} : (!Tile, !Tile, i1, index, index, index, !Sums) -> ()
    %s_rows = memref.reinterpret_cast %scores to offset: [%slot], sizes: [32, 32], strides: [32, 1] : !Y to !Floats
    "ascend.fixpipe"(%s, %s_rows) : (!Sums, !Floats) -> ()
    "ascend.each_half"() ({ ^bb0(%half: index):
      %skip = arith.muli %half, %c512 : index
      %mine = arith.addi %slot, %skip : index
      %from = memref.reinterpret_cast %scores to offset: [%mine], sizes: [512], strides: [1] : !Y to !FloatRows
      %to = memref.reinterpret_cast %weights to offset: [%mine], sizes: [512], strides: [1] : !Q to !HalfRows
      %wide = memref.alloc() : !Wide
      "ascend.load"(%from, %c0, %wide) : (!FloatRows, index, !Wide) -> ()
      %e = memref.alloc() : !Wide
      "ascend.unary"(%wide, %e) {function = "exp"} : (!Wide, !Wide) -> ()
      "ascend.binary"(%total, %e, %total) {function = "add"} : (!Wide, !Wide, !Wide) -> ()
      %narrow = memref.alloc() : !Narrow
      "ascend.cast"(%e, %narrow) {rounding = "rint"} : (!Wide, !Narrow) -> ()
      "ascend.store"(%narrow, %to) : (!Narrow, !HalfRows) -> ()
    }) : () -> ()
    %p_rows = memref.reinterpret_cast %weights to offset: [%slot], sizes: [32, 32], strides: [32, 1] : !Q to !Halves
    %p1 = memref.alloc() : !Tile
    "ascend.load_matrix"(%p_rows, %p1) : (!Halves, !Tile) -> ()
    %v_rows = memref.reinterpret_cast %v to offset: [%j], sizes: [32, 32], strides: [32, 1] : !KV to !Halves
    %v1 = memref.alloc() : !Tile
    "ascend.load_matrix"(%v_rows, %v1) : (!Halves, !Tile) -> ()
    %first = arith.cmpi eq, %j, %c0 : index
    "ascend.matmul"(%p1, %v1, %first, %c32, %c32, %c32, %out) {transposed = [false, false]} : (!Tile, !Tile, i1, index, index, index, !Sums) -> ()
  }
  %y_rows = memref.reinterpret_cast %y to offset: [%tile], sizes: [32, 32], strides: [32, 1] : !Y to !Floats
  "ascend.fixpipe"(%out, %y_rows) : (!Sums, !Floats) -> ()
  "ascend.each_half"() ({ ^bb0(%half: index):
    %before = arith.muli %half, %c512 : index
    %start = arith.addi %tile, %before : index
    %rows = memref.reinterpret_cast %totals to offset: [%start], sizes: [512], strides: [1] : !Y to !FloatRows
    "ascend.store"(%total, %rows) : (!Wide, !FloatRows) -> ()
  }) : () -> ()
  return
}
