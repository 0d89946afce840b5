// RUN: npucc-opt %s --defer-scales | FileCheck %s --check-prefix=DEFER
// RUN: npucc-opt %s --defer-scales --online-softmax=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --defer-scales --online-softmax=target=x86-64-v3 --schedule=target=x86-64-v3 --tile | FileCheck %s --check-prefix=TILE

// The product takes the weights as they are, and the division follows it.
// DEFER: math.exp
// DEFER-NOT: arith.divf
// DEFER: "npu.contract"
// DEFER: arith.divf

// Each chunk has its own maximum and sums, and two states merge them.
// CHECK: combiner = "max", loop = [1, 1]
// CHECK: "npu.contract"
// CHECK: loop = [2, 1]
// CHECK: combiner = "scaled_sum", loop = [1, 1]
// CHECK: combiner = "scaled_sum", loop = [2, 1]

// No buffer holds a whole row, and the loop stops at the diagonal.
// TILE-NOT: "scratch"{{.*}}x2048xf32
// TILE: "npu_tile.loop"
// TILE: "npu_tile.contract"
// TILE: }) {extents = {{.*}}, where =
func.func @causal(%s: tensor<2048x2048xf32>, %v: tensor<2048x64xf32>) -> tensor<2048x64xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %a = "npu.read"(%s) : (tensor<2048x2048xf32>) -> f32
    %seen = "npu.holds"() {value = affine_map<(d0, d1) -> (d0 - d1)>} : () -> i1
    %hidden = arith.constant 0xFF800000 : f32
    %b = arith.select %seen, %a, %hidden : f32
    "npu.yield"(%b) : (f32) -> ()
  }) {combiner = "max", reduced = [2048]} : () -> tensor<2048xf32>
  %w = "npu.map"() ({
    %a = "npu.read"(%s) : (tensor<2048x2048xf32>) -> f32
    %seen = "npu.holds"() {value = affine_map<(d0, d1) -> (d0 - d1)>} : () -> i1
    %hidden = arith.constant 0xFF800000 : f32
    %b = arith.select %seen, %a, %hidden : f32
    %top = "npu.read"(%m) : (tensor<2048xf32>) -> f32
    %c = arith.subf %b, %top : f32
    %d = math.exp %c : f32
    "npu.yield"(%d) : (f32) -> ()
  }) : () -> tensor<2048x2048xf32>
  %sum = "npu.reduce"() ({
    %a = "npu.read"(%w) : (tensor<2048x2048xf32>) -> f32
    "npu.yield"(%a) : (f32) -> ()
  }) {combiner = "sum", reduced = [2048]} : () -> tensor<2048xf32>
  %p = "npu.map"() ({
    %a = "npu.read"(%w) : (tensor<2048x2048xf32>) -> f32
    %b = "npu.read"(%sum) : (tensor<2048xf32>) -> f32
    %c = arith.divf %a, %b : f32
    "npu.yield"(%c) : (f32) -> ()
  }) : () -> tensor<2048x2048xf32>
  %y = "npu.contract"() ({
    %a = "npu.read"(%p) {at = affine_map<(d0, d1, d2) -> (d0, d2)>} : (tensor<2048x2048xf32>) -> f32
    %b = "npu.read"(%v) {at = affine_map<(d0, d1, d2) -> (d2, d1)>} : (tensor<2048x64xf32>) -> f32
    "npu.yield"(%a, %b) : (f32, f32) -> ()
  }) {reduced = [2048]} : () -> tensor<2048x64xf32>
  return %y : tensor<2048x64xf32>
}
