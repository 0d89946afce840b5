"""What the torch dialect's types leave out. Without these a tensor is static and row-major."""

TYPE = "npu.type"  # on an argument or result of the function: its shape and strides
TYPES = "npu.types"  # on an op: the shapes of its results
NAMES = "npu.names"  # on an op: the FX names of its results
VALUE = "npu.value"  # on a `SIZE_OP`: the expression of dynamic sizes that it stands for
SIZE_OP = "torch.npucc.size"
ASSERTION = "aten._functional_assert_async.msg"  # among control flow, it needs no use to be kept
