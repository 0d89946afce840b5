// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=x86-64-v4,vdpbf16ps=1 precision=bf16 weights=1" | FileCheck %s --check-prefix=BF16
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=x86-64-v3 precision=bf16 weights=1" | FileCheck %s --check-prefix=WEIGHTS
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=ascend910b precision=int8 weights=1" --simplify --factor-scales=target=ascend910b | FileCheck %s --check-prefix=INT8
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=ascend910b precision=int8 weights=1,2 statistics=1,2" | FileCheck %s --check-prefix=CALIBRATED
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=armv8-a precision=int4 weights=1" | FileCheck %s --check-prefix=INT4
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=ascend910b precision=int4 weights=1" --simplify --factor-scales=target=ascend910b | FileCheck %s --check-prefix=UNPACKED
// RUN: npucc-opt %s --torch-to-npu --reduce-precision="target=ascend910b precision=int8" | FileCheck %s --check-prefix=NO-WEIGHT
// RUN: not npucc-opt %s --reduce-precision=precision=fp8 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// BF16-DAG: -> tensor<64x8xbf16>
// BF16-DAG: -> tensor<4x64xbf16>
// BF16: "npu.contract"
// BF16-NEXT: (tensor<4x64xbf16>) -> f32
// BF16-NEXT: (tensor<64x8xbf16>) -> f32

// WEIGHTS: "npu.contract"
// WEIGHTS-NEXT: "npu.read"(%arg0)
// WEIGHTS-NEXT: (tensor<64x8xbf16>) -> f32

// Both operands are rotated in three steps, and the product is of integers.
// INT8: {along = {{.*}}} : () -> tensor<4x16x4xf32>
// INT8: -> tensor<4x64xi8>
// INT8: {along = {{.*}}} : () -> tensor<8x16x4xf32>
// INT8: -> tensor<8x64xi8>
// INT8: "npu.contract"
// INT8: -> tensor<4x8xi32

// Nothing is rotated, and the means that were taken out come back after the product.
// CALIBRATED-NOT: along
// CALIBRATED: "npu.read"(%arg2)
// CALIBRATED-NOT: along
// CALIBRATED: %[[SUMS:.*]] = "npu.contract"
// CALIBRATED: "npu.read"(%[[SUMS]])
// CALIBRATED: arith.addf

// INT4: -> tensor<4x64xi8>
// INT4: -> tensor<8x2x1xbf16>
// INT4: arith.constant -8 : i32
// INT4: arith.constant 7 : i32
// INT4: -> tensor<8x64xi8>

// UNPACKED: -> tensor<4x64xbf16>
// UNPACKED: arith.constant -8 : i32
// UNPACKED: -> tensor<8x64xbf16>
// UNPACKED: "npu.contract"
// UNPACKED: -> tensor<4x8xf32

// NO-WEIGHT-NOT: "npu.map"
// NO-WEIGHT: "npu.contract"

// UNKNOWN: precision is one of bf16, f16, int8, int4, not fp8
!x = !torch.vtensor<[4,64],f32>
!w = !torch.vtensor<[64,8],f32>
!y = !torch.vtensor<[4,8],f32>
func.func @linear(%x: !x, %w: !w, %statistics: !torch.vtensor<[2,64],f32>) -> !y {
  %y = torch.aten.mm %x, %w : !x, !w -> !y
  return %y : !y
}
