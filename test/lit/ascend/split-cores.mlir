// RUN: npucc-opt %s --compile-to-tiles=target=ascend910b,scratchpad_bytes=32768 --split-cores=target=ascend910b | FileCheck %s
// RUN: npucc-opt %s --compile-to-tiles=target=ascend910b,scratchpad_bytes=32768 --split-cores=target=ascend910b --select-instructions --insert-dma=target=ascend910b --legalize=target=ascend910b | FileCheck %s --check-prefix=MIX

// The sums go to a workspace, which is one more argument. Each vector core loads its half of that
// at once, and then takes it in two strips.
// CHECK: ^bb0({{.*}}, %arg3: !npu_tile.buffer<"global", tensor<64x48xf32
// CHECK: "npu_tile.map"(%arg3)
// CHECK: "npu_tile.loop"
// CHECK-NEXT: "npu_tile.map"(%[[HALF:.*]]) (
// CHECK-NEXT: "npu.read"(%arg3)
// CHECK: parallel = [32, 48]
// CHECK-NEXT: "npu_tile.loop"
// CHECK-NEXT: "npu_tile.map"(%arg2)
// CHECK-NEXT: "npu.read"(%[[HALF]])
// CHECK: parallel = [16, 48]
// CHECK: turns = "apart"
// CHECK: workspaces = 1

// MIX: ascend.core_type = "mix"
// MIX: "ascend.fixpipe"
// MIX: "ascend.each_half"
// MIX: function = "exp"
func.func @linear(%x: tensor<128x64xf16>, %w: tensor<96x64xf16>) -> tensor<128x96xf32> attributes {npu.shared = 2} {
  %s = "npu.contract"() ({
    %a = "npu.read"(%x) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<128x64xf16>) -> f32
    %b = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<96x64xf16>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [64], tiles = [64, 48, 0]} : () -> tensor<128x96xf32>
  %y = "npu.map"() ({
    %a = "npu.read"(%s) : (tensor<128x96xf32>) -> f32
    %b = math.exp %a : f32
    "npu.yield"(%b) : (f32) -> ()
  }) {tiles = [64, 48]} : () -> tensor<128x96xf32>
  return %y : tensor<128x96xf32>
}
