// RUN: npucc-opt %s --split-input-file --canonicalize --cse | FileCheck %s

// Equal reads and equal stages merge, constants fold, and an unused stage goes.
// CHECK-LABEL: func.func @merges
// CHECK-NEXT: %[[THREE:.*]] = arith.constant 3.0
// CHECK-NEXT: %[[A:.*]] = "npu.map"
// CHECK-NEXT: %[[X:.*]] = "npu.read"(%arg0)
// CHECK-NEXT: arith.mulf %[[X]], %[[THREE]]
// CHECK: "npu.map"
// CHECK-NEXT: %[[LEFT:.*]] = "npu.read"(%[[A]])
// CHECK-NEXT: arith.addf %[[LEFT]], %[[LEFT]]
// CHECK-NOT: "npu.map"
// CHECK: return
!t = tensor<8xf32>
func.func @merges(%x: !t) -> !t {
  %a = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> f32
    %one = arith.constant 1.0 : f32
    %two = arith.constant 2.0 : f32
    %three = arith.addf %one, %two : f32
    %1 = arith.mulf %0, %three : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !t
  %b = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> f32
    %three = arith.constant 3.0 : f32
    %1 = arith.mulf %0, %three : f32
    "npu.yield"(%1) : (f32) -> ()
  }) : () -> !t
  %y = "npu.map"() ({
    %0 = "npu.read"(%a) : (!t) -> f32
    %1 = "npu.read"(%b) : (!t) -> f32
    %2 = arith.addf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> !t
  %unused = "npu.map"() ({
    %0 = "npu.read"(%y) : (!t) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> !t
  return %y : !t
}

// -----

// An unused stage stays for its check, and equal results keep a tensor each.
// CHECK-LABEL: func.func @keeps
// CHECK: "npu.check"
// CHECK: %[[A:.*]] = "npu.map"
// CHECK: %[[B:.*]] = "npu.map"
// CHECK: return %[[A]], %[[B]]
!t = tensor<8xi1>
func.func @keeps(%x: !t) -> (!t, !t) {
  %unused = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> i1
    %1 = "npu.check"(%0) {message = "false"} : (i1) -> i1
    "npu.yield"(%1) : (i1) -> ()
  }) : () -> !t
  %a = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> i1
    "npu.yield"(%0) : (i1) -> ()
  }) : () -> !t
  %b = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> i1
    "npu.yield"(%0) : (i1) -> ()
  }) : () -> !t
  return %a, %b : !t, !t
}

// -----

// `%a` is overwritten, so `%b` cannot become it.
// CHECK-LABEL: func.func @tied
// CHECK: %[[A:.*]] = "npu.map"()
// CHECK: %[[B:.*]] = "npu.map"()
// CHECK: "npu.map"(%[[A]])
// CHECK: "npu.read"(%[[B]])
!t = tensor<8xf32>
func.func @tied(%x: !t) -> !t {
  %a = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> !t
  %b = "npu.map"() ({
    %0 = "npu.read"(%x) : (!t) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : () -> !t
  %y = "npu.map"(%a) ({
    %0 = "npu.read"(%b) {at = affine_map<(d0) -> (7 - d0)>} : (!t) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) : (!t) -> !t
  return %y : !t
}

// -----

// An unused buffer and an empty loop go. Stores stay, even equal ones.
// CHECK: "npu_tile.grid"
// CHECK-NEXT: "npu_tile.map"(%arg0)
// CHECK: "npu_tile.loop"
// CHECK-NEXT: "npu_tile.map"(%arg0)
// CHECK-NOT: "npu_tile.loop"
!global = !npu_tile.buffer<"global", tensor<f32>>
"npu_tile.kernel"() ({
^bb0(%y: !global):
  "npu_tile.grid"() ({
    %unused = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<8xf32>>
    "npu_tile.map"(%y) ({
      %0 = "npu.read"(%y) : (!global) -> f32
      %1 = arith.addf %0, %0 : f32
      "npu.yield"(%1) : (f32) -> ()
    }) : (!global) -> ()
    "npu_tile.loop"() ({
      "npu_tile.map"(%y) ({
        %0 = "npu.read"(%y) : (!global) -> f32
        %1 = arith.addf %0, %0 : f32
        "npu.yield"(%1) : (f32) -> ()
      }) : (!global) -> ()
    }) {extents = [2]} : () -> ()
    "npu_tile.loop"() ({ ^bb0: }) {extents = [2]} : () -> ()
  }) {extents = []} : () -> ()
}) {sym_name = "stores"} : () -> ()
