// y = relu(x @ w + bias) in bands of `n` rows, for an x of 2n x 21 and a y of 2n x 24.
// w is 32x32, and comes in two halves of its columns. x's last block is filled up with zeros.
!Flat = memref<1024xf16, "gm">
!Band = memref<?x21xf16, strided<[21, 1], offset: ?>, "gm">
!Columns = memref<32x16xf16, strided<[32, 1], offset: ?>, "gm">
!Strip = memref<32x16xf16, strided<[32, 1], offset: ?>, "l1">
!Row = memref<1x24xf32, strided<[24, 1]>, "gm">
!Out = memref<?x24xf16, strided<[24, 1], offset: ?>, "gm">
!Tile = memref<32x32xf16, "l1">
!Part = memref<?x32xf16, strided<[32, 1], offset: ?>, "l1">
!Bias = memref<1x32xf32, "l1">
!Sums = memref<32x32xf32, "l0c">
!SumsPart = memref<?x24xf32, strided<[32, 1], offset: ?>, "l0c">
func.func @npucc_kernel(%x: !Flat, %w: !Flat, %bias: memref<24xf32, "gm">, %y: !Flat, %size: i64) attributes {ascend.core_type = "cube"} {
  %true = arith.constant true
  %c0 = arith.constant 0 : index
  %c16 = arith.constant 16 : index
  %c21 = arith.constant 21 : index
  %c24 = arith.constant 24 : index
  %c32 = arith.constant 32 : index
  %n = arith.index_cast %size : i64 to index
  %m = arith.addi %n, %n : index
  %a = memref.alloc() : !Tile
  scf.for %row = %c0 to %m step %n {
    %at = arith.muli %row, %c21 : index
    %band = memref.reinterpret_cast %x to offset: [%at], sizes: [%n, 21], strides: [21, 1] : !Flat to !Band
    %part = memref.subview %a[%row, 0] [%n, 32] [1, 1] : !Tile to !Part
    "ascend.load_matrix"(%band, %part) : (!Band, !Part) -> ()
  }
  %b = memref.alloc() : !Tile
  scf.for %column = %c0 to %c32 step %c16 {
    %columns = memref.reinterpret_cast %w to offset: [%column], sizes: [32, 16], strides: [32, 1] : !Flat to !Columns
    %strip = memref.subview %b[0, %column] [32, 16] [1, 1] : !Tile to !Strip
    "ascend.load_matrix"(%columns, %strip) : (!Columns, !Strip) -> ()
  }
  %bias_row = memref.reinterpret_cast %bias to offset: [0], sizes: [1, 24], strides: [24, 1] : memref<24xf32, "gm"> to !Row
  %start = memref.alloc() : !Bias
  "ascend.load_matrix"(%bias_row, %start) : (!Row, !Bias) -> ()
  %sums = memref.alloc() : !Sums
  "ascend.matmul"(%a, %b, %true, %m, %c32, %c24, %start, %sums) {transposed = [false, false]} : (!Tile, !Tile, i1, index, index, index, !Bias, !Sums) -> ()
  scf.for %row = %c0 to %m step %n {
    %at = arith.muli %row, %c24 : index
    %out = memref.reinterpret_cast %y to offset: [%at], sizes: [%n, 24], strides: [24, 1] : !Flat to !Out
    %part = memref.subview %sums[%row, 0] [%n, 24] [1, 1] : !Sums to !SumsPart
    "ascend.fixpipe"(%part, %out) {relu} : (!SumsPart, !Out) -> ()
  }
  return
}
