// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// Half precision computes in f32 and is rounded as it is stored. The row is broadcast by its index.
// CHECK-LABEL: func.func @add
// CHECK: "npu.map"
// CHECK-NEXT: "npu.read"(%arg0) {{.*}} -> f32
// CHECK-NEXT: "npu.read"(%arg1) {at = affine_map<(d0, d1) -> (d1)>} {{.*}} -> f32
// CHECK-NEXT: arith.addf
// CHECK-NEXT: "npu.yield"
// CHECK-NEXT: -> tensor<2x8xf16
func.func @add(%x: !torch.vtensor<[2,8],f16>, %row: !torch.vtensor<[8],f16>) -> !torch.vtensor<[2,8],f16> {
  %one = torch.constant.int 1
  %y = torch.aten.add.Tensor %x, %row, %one : !torch.vtensor<[2,8],f16>, !torch.vtensor<[8],f16>, !torch.int -> !torch.vtensor<[2,8],f16>
  return %y : !torch.vtensor<[2,8],f16>
}

// CHECK-LABEL: func.func @cube
// CHECK-NOT: math.powf
// CHECK-COUNT-2: arith.mulf
// CHECK-NEXT: "npu.yield"
func.func @cube(%x: !torch.vtensor<[8],f32>) -> !torch.vtensor<[8],f32> {
  %three = torch.constant.int 3
  %y = torch.aten.pow.Tensor_Scalar %x, %three : !torch.vtensor<[8],f32>, !torch.int -> !torch.vtensor<[8],f32>
  return %y : !torch.vtensor<[8],f32>
}

// CHECK-LABEL: func.func @integer_division
// CHECK: "npu.check"({{.*}}) {message = "ZeroDivisionError"}
// CHECK: arith.remsi
func.func @integer_division(%x: !torch.vtensor<[8],si32>, %y: !torch.vtensor<[8],si32>) -> !torch.vtensor<[8],si32> {
  %z = torch.aten.fmod.Tensor %x, %y : !torch.vtensor<[8],si32>, !torch.vtensor<[8],si32> -> !torch.vtensor<[8],si32>
  return %z : !torch.vtensor<[8],si32>
}
