// RUN: npucc-opt %s --split-input-file --torch-to-npu | npucc-opt --split-input-file --cse | FileCheck %s

!x = !torch.vtensor<[4],f32>
!b = !torch.vtensor<[],i1>

// A side that gives its operand copies it, so that both can write the result where it is wanted.
// CHECK-LABEL: func.func @branch
// CHECK:         %[[TEST:.*]] = "npu.map"
// CHECK:         %[[P:.*]] = tensor.extract %[[TEST]][]
// CHECK:         scf.if %[[P]]
// CHECK:           math.exp
// CHECK:           scf.yield
// CHECK:         } else {
// CHECK:           %[[COPY:.*]] = "npu.map"
// CHECK:             "npu.read"(%arg1)
// CHECK:           scf.yield %[[COPY]]
func.func @branch(%p: !b, %x: !x) -> !x {
  %test = torch.prim.ListConstruct %p : (!b) -> !torch.list<vtensor>
  %y = torch.operator "torch.higher_order.cond"(%test) : (!torch.list<vtensor>) -> !x {
    %e = torch.aten.exp %x : !x -> !x
    torch.operator_terminator %e : !x
  }, {
    torch.operator_terminator %x : !x
  }
  return %y : !x
}

// -----

!row = !torch.vtensor<[4],f32>
!rows = !torch.vtensor<[9,4],f32>

// A scan carries a counter, its state and its stack. A trip looks one row up and scatters one.
// CHECK-LABEL: func.func @scan
// CHECK:         scf.while (%[[I:.*]] = %{{.*}}, %{{.*}} = %{{.*}}, %{{.*}} = %{{.*}}) : (tensor<i32, []>, tensor<4xf32, [1]>, tensor<9x4xf32, [4, 1]>)
// CHECK:           "npu.read"(%[[I]])
// CHECK:           arith.cmpi slt
// CHECK:           scf.condition
// CHECK:         } do {
// CHECK:           "npu.read"(%arg1, %{{.*}}) {{.*}}lookups = [0]
// CHECK:           arith.mulf
// CHECK:           "npu.scatter"
// CHECK:           scf.yield
func.func @scan(%start: !row, %xs: !rows) -> !rows {
  %starts = torch.prim.ListConstruct %start : (!row) -> !torch.list<vtensor>
  %inputs = torch.prim.ListConstruct %xs : (!rows) -> !torch.list<vtensor>
  %y:2 = torch.operator "torch.higher_order.scan"(%starts, %inputs) : (!torch.list<vtensor>, !torch.list<vtensor>) -> (!row, !rows) {
  ^bb0(%state: !row, %x: !row):
    %new = torch.aten.mul.Tensor %state, %x : !row, !row -> !row
    torch.operator_terminator %new, %new : !row, !row
  }
  return %y#1 : !rows
}
