// RUN: npucc-opt %s --tile --share-taps | FileCheck %s

// The taps one row apart share an exp of nine rows. The tap one column along keeps its own.
// CHECK: "npu_tile.map"(%[[ROWS:.*]]) (
// CHECK: math.exp
// CHECK-NOT: math.exp
// CHECK: parallel = [9, 64]
// CHECK: "npu_tile.map"(%arg1)
// CHECK-COUNT-2: "npu.read"(%[[ROWS]])
// CHECK: "npu.read"(%arg0)
// CHECK: math.exp
func.func @window(%x: tensor<17x65xf32>) -> tensor<16x64xf32> attributes {npu.shared = 2} {
  %y = "npu.map"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1)>} : (tensor<17x65xf32>) -> f32
    %b = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0 + 1, d1)>} : (tensor<17x65xf32>) -> f32
    %c = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1 + 1)>} : (tensor<17x65xf32>) -> f32
    %ea = math.exp %a : f32
    %eb = math.exp %b : f32
    %ec = math.exp %c : f32
    %two = arith.addf %ea, %eb : f32
    %three = arith.addf %two, %ec : f32
    "npu.yield"(%three) : (f32) -> ()
  }) {tiles = [8, 64]} : () -> tensor<16x64xf32>
  return %y : tensor<16x64xf32>
}
