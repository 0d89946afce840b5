// RUN: npucc-opt %s --tile --bytes-as-floats --select-instructions | FileCheck %s

// The clamp keeps it within a byte, so nothing wraps.
// CHECK: math.roundeven
// CHECK: arith.subf
// CHECK-NEXT: arith.fptosi
// CHECK-NOT: arith.shli
// CHECK: sym_name = "clamped"
func.func @clamped(%x: tensor<64xf32>) -> tensor<64xi8> attributes {npu.shared = 1} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<64xf32>) -> f32
    %low = arith.constant 0.0 : f32
    %high = arith.constant 255.0 : f32
    %zero = arith.constant 128 : i32
    %0 = arith.maximumf %a, %low : f32
    %1 = arith.minimumf %0, %high : f32
    %2 = math.roundeven %1 : f32
    %3 = arith.fptosi %2 : f32 to i32
    %4 = arith.subi %3, %zero : i32
    "npu.yield"(%4) : (i32) -> ()
  }) : () -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK: arith.fptosi
// CHECK: arith.shli
// CHECK: sym_name = "unbounded"
func.func @unbounded(%x: tensor<64xf32>) -> tensor<64xi8> attributes {npu.shared = 1} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<64xf32>) -> f32
    %0 = arith.fptosi %a : f32 to i32
    "npu.yield"(%0) : (i32) -> ()
  }) : () -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK: arith.sitofp
// CHECK: arith.subf
// CHECK: sym_name = "zero_point"
func.func @zero_point(%x: tensor<64xui8>) -> tensor<64xf32> attributes {npu.shared = 1} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) : (tensor<64xui8>) -> i32
    %zero = arith.constant 3 : i32
    %0 = arith.subi %a, %zero : i32
    %1 = arith.sitofp %0 : i32 to f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> tensor<64xf32>
  return %y : tensor<64xf32>
}
