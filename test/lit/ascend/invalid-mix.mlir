// RUN: not npucc-opt %s --split-input-file 2>&1 | FileCheck %s

// Each op is where its kind of core will run it.

// CHECK: 'ascend.store' op runs only on a vector core
func.func @f(%a: memref<8xf32, "ub">, %b: memref<8xf32, "gm">) attributes {ascend.core_type = "mix"} {
  "ascend.store"(%a, %b) : (memref<8xf32, "ub">, memref<8xf32, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.fixpipe' op runs only on a cube core
func.func @f(%a: memref<16x16xf32, "l0c">, %b: memref<16x16xf32, "gm">) attributes {ascend.core_type = "mix"} {
  "ascend.each_half"() ({ ^bb0(%half: index):
    "ascend.fixpipe"(%a, %b) : (memref<16x16xf32, "l0c">, memref<16x16xf32, "gm">) -> ()
  }) : () -> ()
  return
}

// -----

// CHECK: 'ascend.fixpipe' op runs only on a cube core
func.func @f(%a: memref<16x16xf32, "l0c">, %b: memref<16x16xf32, "gm">) attributes {ascend.core_type = "vector"} {
  "ascend.fixpipe"(%a, %b) : (memref<16x16xf32, "l0c">, memref<16x16xf32, "gm">) -> ()
  return
}

// -----

// CHECK: 'ascend.each_half' op belongs on the cube's side of a "mix" kernel
func.func @f() attributes {ascend.core_type = "cube"} {
  "ascend.each_half"() ({ ^bb0(%half: index): }) : () -> ()
  return
}

// -----

// CHECK: 'ascend.each_half' op belongs on the cube's side of a "mix" kernel
func.func @f() attributes {ascend.core_type = "mix"} {
  "ascend.each_half"() ({ ^bb0(%outer: index):
    "ascend.each_half"() ({ ^bb0(%half: index): }) : () -> ()
  }) : () -> ()
  return
}

// -----

// CHECK: 'ascend.each_half' op needs one block, whose argument is an index
func.func @f() attributes {ascend.core_type = "mix"} {
  "ascend.each_half"() ({ ^bb0(%half: i64): }) : () -> ()
  return
}
