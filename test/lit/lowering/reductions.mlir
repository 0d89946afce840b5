// RUN: npucc-opt %s --torch-to-npu | FileCheck %s

// The size is dynamic, but its limit lets positions be i32 until they are stored.
// CHECK-LABEL: func.func @argmax
// CHECK: combiner = "max", reduced = affine_map<()[s0] -> (s0)>
// CHECK: "npu.index"() {{.*}} -> i32
// CHECK: combiner = "min"{{.*}} -> tensor<i32>
// CHECK: arith.extsi
module attributes {npu.sizes = [array<i64: 100, 65536>]} {
  func.func @argmax(%x: !torch.vtensor<[?],f32> {npu.type = tensor<?xf32, {shape = affine_map<()[s0] -> (s0)>}>}) -> !torch.vtensor<[],si64> {
    %dim = torch.constant.int 0
    %false = torch.constant.bool false
    %y = torch.aten.argmax %x, %dim, %false : !torch.vtensor<[?],f32>, !torch.int, !torch.bool -> !torch.vtensor<[],si64>
    return %y : !torch.vtensor<[],si64>
  }
}
