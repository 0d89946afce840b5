// y = a @ b + bias, from bytes into 32-bit sums.
!Bytes = memref<32x32xi8, strided<[32, 1]>, "gm">
!Row = memref<1x32xi32, strided<[32, 1]>, "gm">
!Out = memref<32x32xi32, strided<[32, 1]>, "gm">
!Tile = memref<32x32xi8, "l1">
!Bias = memref<1x32xi32, "l1">
!Sums = memref<32x32xi32, "l0c">
func.func @npucc_kernel(%a: memref<1024xi8, "gm">, %b: memref<1024xi8, "gm">, %bias: memref<32xi32, "gm">, %y: memref<1024xi32, "gm">) attributes {ascend.core_type = "cube"} {
  %true = arith.constant true
  %n = arith.constant 32 : index
  %a_rows = memref.reinterpret_cast %a to offset: [0], sizes: [32, 32], strides: [32, 1] : memref<1024xi8, "gm"> to !Bytes
  %a1 = memref.alloc() : !Tile
  "ascend.load_matrix"(%a_rows, %a1) : (!Bytes, !Tile) -> ()
  %b_rows = memref.reinterpret_cast %b to offset: [0], sizes: [32, 32], strides: [32, 1] : memref<1024xi8, "gm"> to !Bytes
  %b1 = memref.alloc() : !Tile
  "ascend.load_matrix"(%b_rows, %b1) : (!Bytes, !Tile) -> ()
  %row = memref.reinterpret_cast %bias to offset: [0], sizes: [1, 32], strides: [32, 1] : memref<32xi32, "gm"> to !Row
  %start = memref.alloc() : !Bias
  "ascend.load_matrix"(%row, %start) : (!Row, !Bias) -> ()
  %sums = memref.alloc() : !Sums
  "ascend.matmul"(%a1, %b1, %true, %n, %n, %n, %start, %sums) {transposed = [false, false]} : (!Tile, !Tile, i1, index, index, index, !Bias, !Sums) -> ()
  %out = memref.reinterpret_cast %y to offset: [0], sizes: [32, 32], strides: [32, 1] : memref<1024xi32, "gm"> to !Out
  "ascend.fixpipe"(%sums, %out) : (!Sums, !Out) -> ()
  return
}
