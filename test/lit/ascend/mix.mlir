// RUN: npucc-opt %S/../../passes/ascend/kernels/attention.mlir --double-buffer=target=ascend910b \
// RUN:   --reuse-buffers | FileCheck %s --check-prefix=BUFFERS
// RUN: npucc-opt %S/../../passes/ascend/kernels/attention.mlir --emit-hivm | FileCheck %s --check-prefix=MIX
// RUN: npucc-opt %S/../../passes/ascend/kernels/linear.mlir --emit-hivm | FileCheck %s --check-prefix=CUBE

// Sums that leave in a loop, and what a half loads there, have two copies.
// BUFFERS: scf.for
// BUFFERS: "ascend.double_buffer"({{.*}}"l0c">
// BUFFERS: "ascend.each_half"
// BUFFERS: "ascend.double_buffer"(%[[LOADED:.*]]) : (memref<512xf32, "ub">)
// BUFFERS-NEXT: "ascend.load"({{.*}}, %[[LOADED]])

// MIX: func.func @npucc_kernel({{.*}}: i64 {hacc.arg_type = #hacc.arg_type<ffts_base_address>})
// MIX-SAME: #hivm.func_core_type<MIX>
// MIX: scf.for
// MIX: "hivm.hir.fixpipe"
// MIX-NEXT: "hivm.hir.get_sub_block_idx"
// MIX-NOT: each_half

// CUBE: "hivm.hir.nd2nz"({{.*}}memref<2x?x16x16xf16, strided<[512, 256, 16, 1], offset: ?>
// CUBE: "hivm.hir.load"({{.*}}memref<1x24xf32, strided<[32, 1], offset: ?>, #hivm.address_space<cbuf>>
// CUBE: "hivm.hir.mmadL1"({{.*}}memref<2x2x16x16xf32, #hivm.address_space<cc>>, memref<1x32xf32
// CUBE: "hivm.hir.fixpipe"({{.*}}<F322F16>{{.*}}<NORMAL_RELU>
