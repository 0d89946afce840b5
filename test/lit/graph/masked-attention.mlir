// RUN: npucc-opt %s --bound-masks | FileCheck %s --check-prefix=BOUND
// RUN: npucc-opt %s --split-keys=target=ascend910b | FileCheck %s --check-prefix=SPLIT
// RUN: npucc-opt %s --compile-to-tiles=target=x86-64-v3 | FileCheck %s --check-prefix=TILE

// The best bias, the hidden keys at each end, and the promise that they count for nothing.
// BOUND: combiner = "max", reduced = [2048]} : () -> tensor<f32>
// BOUND-COUNT-2: combiner = "min", reduced = [2048]} : () -> tensor<i32>
// BOUND: "npu.masked"{{.*}} -> (d1)>
// BOUND: "npu.masked"{{.*}} -> (-d1 + 2047)>

// Eight parts have a maximum and sums of their own, which are then merged.
// SPLIT: combiner = "max", reduced = [256]} : () -> tensor<3x8xf32
// SPLIT: reduced = [256]} : () -> tensor<3x64x8xf32
// SPLIT: combiner = "max", reduced = [8]} : () -> tensor<3xf32>
// SPLIT: combiner = "sum", reduced = [8]} : () -> tensor<3x64xf32>

// TILE: "npu_tile.loop"
// TILE-COUNT-2: "npu_tile.bound"
// TILE-NOT: "npu.masked"
func.func @cache(%q: tensor<3x64xf32>, %k: tensor<2048x64xf32>, %v: tensor<2048x64xf32>, %mask: tensor<2048xf32>) -> tensor<3x64xf32> {
  %s = "npu.contract"() ({
    %a = "npu.read"(%q) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<3x64xf32>) -> f32
    %b = "npu.read"(%k) {at = affine_map<(d0, d1, d2) -> (d1, d2)>} : (tensor<2048x64xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [64]} : () -> tensor<3x2048xf32>
  %t = "npu.map"() ({
    %a = "npu.read"(%s) : (tensor<3x2048xf32>) -> f32
    %b = "npu.read"(%mask) {at = affine_map<(d0, d1) -> (d1)>} : (tensor<2048xf32>) -> f32
    %c = arith.addf %a, %b : f32
    "npu.yield"(%c) : (f32) -> ()
  }) : () -> tensor<3x2048xf32>
  %m = "npu.reduce"() ({
    %a = "npu.read"(%t) : (tensor<3x2048xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "max", reduced = [2048]} : () -> tensor<3xf32>
  %w = "npu.map"() ({
    %a = "npu.read"(%t) : (tensor<3x2048xf32>) -> f32
    %top = "npu.read"(%m) : (tensor<3xf32>) -> f32
    %b = arith.subf %a, %top : f32
    %c = math.exp %b : f32
    "npu.yield"(%c) : (f32) -> ()
  }) : () -> tensor<3x2048xf32>
  %y = "npu.contract"() ({
    %a = "npu.read"(%w) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<3x2048xf32>) -> f32
    %b = "npu.read"(%v) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<2048x64xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [2048]} : () -> tensor<3x64xf32>
  return %y : tensor<3x64xf32>
}
