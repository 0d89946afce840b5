// RUN: npucc-opt %s --expand-math=target=x86-64-v3 | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: npucc-opt %s --expand-math=target=ascend910b | FileCheck %s --check-prefixes=CHECK,NPU

#each = affine_map<(d0) -> (d0)>
#eight = [8]
#once = []
!buffer = !npu_tile.buffer<"global", tensor<8xf32, [1]>>

// The Ascend has an exp. Elsewhere 2^n is two factors, so that results can be denormal.
// NPU: math.exp
// CPU-NOT: math.exp
// CPU-COUNT-2: arith.shli
// CHECK: sym_name = "exp"
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %y = math.exp %x : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "exp"} : () -> ()

// An argument that is never positive needs one factor and no upper clamp.
// CPU-NOT: arith.minimumf
// CPU: arith.shli
// CPU-NOT: arith.shli
// CHECK: sym_name = "exp_at_most_zero"
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %size = math.absf %x : f32
      %negative = arith.negf %size : f32
      %y = math.exp %negative : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "exp_at_most_zero"} : () -> ()

// Neither has a tanh, which becomes one clamped ratio.
// CHECK-NOT: math.tanh
// CHECK: arith.divf
// CHECK-NOT: arith.divf
// CHECK: arith.minimumf
// CHECK: sym_name = "tanh"
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %y = math.tanh %x : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "tanh"} : () -> ()

// A power of three quarters is a product of roots.
// CHECK-COUNT-2: math.sqrt
// CHECK-NEXT: arith.mulf
// CHECK-NEXT: npu.yield
// CHECK: sym_name = "pow"
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %exponent = arith.constant 0.75 : f32
      %y = math.powf %x, %exponent : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "pow"} : () -> ()

// So does a value less its own maximum.
// CPU: combiner = "max"
// CPU-NOT: arith.minimumf
// CPU: arith.shli
// CPU-NOT: arith.shli
// CHECK: sym_name = "softmax"
!top = !npu_tile.buffer<"scratch", tensor<f32, []>>
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    %top = "npu_tile.alloc"() : () -> !top
    "npu_tile.reduce"(%top) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      "npu.yield"(%x) : (f32) -> ()
    }) {at = [], combiner = "max", parallel = #once, reduced = #eight} : (!top) -> ()
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %most = "npu.read"(%top) {at = []} : (!top) -> f32
      %below = arith.subf %x, %most : f32
      %y = math.exp %below : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "softmax"} : () -> ()

// A CPU divides, and takes the long way only for a quotient that a float cannot count.
// CPU: math.fma
// CPU: npu.usually
// NPU-NOT: npu.usually
// CHECK: sym_name = "fmod"
"npu_tile.kernel"() ({
^bb0(%in: !buffer, %out: !buffer):
  "npu_tile.grid"() ({
    "npu_tile.map"(%out) ({
      %x = "npu.read"(%in) {at = #each} : (!buffer) -> f32
      %step = arith.constant 1.7 : f32
      %y = arith.remf %x, %step : f32
      "npu.yield"(%y) : (f32) -> ()
    }) {at = #each, parallel = #eight} : (!buffer) -> ()
  }) {extents = #once} : () -> ()
}) {sym_name = "fmod"} : () -> ()
