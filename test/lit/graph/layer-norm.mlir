// RUN: npucc-opt %s --split-input-file --torch-to-npu --simplify --inline-maps --assign-layouts \
// RUN:   --split-reductions=target=x86-64-v3 --simplify --inline-maps --fuse=target=x86-64-v3 | FileCheck %s
// RUN: npucc-opt %s --split-input-file --torch-to-npu --simplify --inline-maps --assign-layouts \
// RUN:   --split-reductions=target=ascend910b --simplify --inline-maps --fuse=target=ascend910b | FileCheck %s

// layer_norm(x + r) is one kernel that reads each input once, however it is written.

// CHECK-LABEL: func.func @built_in
// CHECK-NEXT: call @
// CHECK-NOT: call @
// CHECK: attributes {npu.shared = 1 : i64}
// CHECK-NEXT: "npu.map"
// CHECK-NEXT: "npu.read"(%arg0)
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK-NOT: "npu.read"(%arg
// CHECK: return
func.func @built_in(%x: !torch.vtensor<[256,768],f32>, %r: !torch.vtensor<[256,768],f32>) -> !torch.vtensor<[256,768],f32> {
  %none = torch.constant.none
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.0e-5
  %h = torch.aten.add.Tensor %x, %r, %one : !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,768],f32>, !torch.int -> !torch.vtensor<[256,768],f32>
  %width = torch.constant.int 768
  %shape = torch.prim.ListConstruct %width : (!torch.int) -> !torch.list<int>
  %y, %mean, %rstd = torch.aten.native_layer_norm %h, %shape, %none, %none, %eps : !torch.vtensor<[256,768],f32>, !torch.list<int>, !torch.none, !torch.none, !torch.float -> !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,1],f32>, !torch.vtensor<[256,1],f32>
  return %y : !torch.vtensor<[256,768],f32>
}

// -----

// CHECK-LABEL: func.func @by_hand
// CHECK-NEXT: call @
// CHECK-NOT: call @
// CHECK: attributes {npu.shared = 1 : i64}
// CHECK-NEXT: "npu.map"
// CHECK-NEXT: "npu.read"(%arg0)
// CHECK-NEXT: "npu.read"(%arg1)
// CHECK-NOT: "npu.read"(%arg
// CHECK: return
func.func @by_hand(%x: !torch.vtensor<[256,768],f32>, %r: !torch.vtensor<[256,768],f32>) -> !torch.vtensor<[256,768],f32> {
  %none = torch.constant.none
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.0e-5
  %h = torch.aten.add.Tensor %x, %r, %one : !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,768],f32>, !torch.int -> !torch.vtensor<[256,768],f32>
  %true = torch.constant.bool true
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %mean = torch.aten.mean.dim %h, %dims, %true, %none : !torch.vtensor<[256,768],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[256,1],f32>
  %centred = torch.aten.sub.Tensor %h, %mean, %one : !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,1],f32>, !torch.int -> !torch.vtensor<[256,768],f32>
  %squares = torch.aten.mul.Tensor %centred, %centred : !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,768],f32> -> !torch.vtensor<[256,768],f32>
  %variance = torch.aten.mean.dim %squares, %dims, %true, %none : !torch.vtensor<[256,768],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[256,1],f32>
  %padded = torch.aten.add.Scalar %variance, %eps, %one : !torch.vtensor<[256,1],f32>, !torch.float, !torch.int -> !torch.vtensor<[256,1],f32>
  %rstd = torch.aten.rsqrt %padded : !torch.vtensor<[256,1],f32> -> !torch.vtensor<[256,1],f32>
  %y = torch.aten.mul.Tensor %centred, %rstd : !torch.vtensor<[256,768],f32>, !torch.vtensor<[256,1],f32> -> !torch.vtensor<[256,768],f32>
  return %y : !torch.vtensor<[256,768],f32>
}
