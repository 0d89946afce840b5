// RUN: npucc-opt %s --torch-to-npu --cut-pieces | FileCheck %s --check-prefixes=CHECK,PLAIN
// RUN: npucc-opt %s --torch-to-npu --cut-pieces=weights=1 | FileCheck %s --check-prefixes=CHECK,FOLDED
// RUN: not npucc-opt %s --torch-to-npu --simplify 2>&1 | FileCheck %s --check-prefix=LEVEL

// LEVEL: --simplify takes a graph before fusion {{.*}}, not a graph with control flow

!x = !torch.vtensor<[4],f32>
!b = !torch.vtensor<[],i1>

// What the loop does not need waits until after it. What comes of a weight goes into the body.
// CHECK-LABEL: func.func @main_0
// CHECK-NOT:     math.sin
// PLAIN:         math.exp
// FOLDED-NOT:    math.exp
// CHECK-LABEL: func.func @main_1
// CHECK-SAME:    -> tensor<i1, []>
// CHECK-LABEL: func.func @main_2
// CHECK-SAME:    npu.writes
// FOLDED:        math.exp
// PLAIN-NOT:     math.exp
// CHECK:         arith.mulf
// CHECK-LABEL: func.func @main_3
// CHECK:         math.sin
func.func @main(%x: !x, %w: !x) -> (!x, !x) {
  %late = torch.aten.sin %x : !x -> !x
  %scale = torch.aten.exp %w : !x -> !x
  %starts = torch.prim.ListConstruct %x : (!x) -> !torch.list<vtensor>
  %y = torch.operator "torch.higher_order.while_loop"(%starts) : (!torch.list<vtensor>) -> !x {
  ^bb0(%carried: !x):
    %p = torch.aten.any %carried : !x -> !b
    torch.operator_terminator %p : !b
  }, {
  ^bb0(%carried: !x):
    %new = torch.aten.mul.Tensor %carried, %scale : !x, !x -> !x
    torch.operator_terminator %new : !x
  }
  return %y, %late : !x, !x
}
