// RUN: npucc-opt %s --schedule=target=ascend910b | FileCheck %s

// Rows that fit the scratchpad are taken whole, several at a time.
// CHECK-LABEL: func.func @short_rows
// CHECK-COUNT-2: tiles = [{{[1-9][0-9]+}}, 0]
func.func @short_rows(%x: tensor<4096x128xf32>) -> tensor<4096x128xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4096x128xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [128]} : () -> tensor<4096xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4096x128xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<4096xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<4096x128xf32>
  return %y : tensor<4096x128xf32>
}

// CHECK-LABEL: func.func @long_rows
// CHECK-COUNT-2: tiles = [1, {{[1-9][0-9]+}}]
func.func @long_rows(%x: tensor<64x100000xf32>) -> tensor<64x100000xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<64x100000xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [100000]} : () -> tensor<64xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<64x100000xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<64xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) : () -> tensor<64x100000xf32>
  return %y : tensor<64x100000xf32>
}

// CHECK-LABEL: func.func @forced
// CHECK-COUNT-2: tiles = [3, 5]
func.func @forced(%x: tensor<4096x128xf32>) -> tensor<4096x128xf32> attributes {npu.shared = 1} {
  %m = "npu.reduce"() ({
    %0 = "npu.read"(%x) : (tensor<4096x128xf32>) -> f32
    "npu.yield"(%0) : (f32) -> ()
  }) {combiner = "max", reduced = [128], tiles = [3, 5]} : () -> tensor<4096xf32>
  %y = "npu.map"() ({
    %0 = "npu.read"(%x) : (tensor<4096x128xf32>) -> f32
    %1 = "npu.read"(%m) : (tensor<4096xf32>) -> f32
    %2 = arith.subf %0, %1 : f32
    "npu.yield"(%2) : (f32) -> ()
  }) {tiles = [3, 5]} : () -> tensor<4096x128xf32>
  return %y : tensor<4096x128xf32>
}
