"""How compile time grows with the graph."""

import torch
import torch.nn.functional as F

from benchmarks.timing import seconds

_OPS_PER_LAYER = 5


def compile_seconds(ops: int, backend: str) -> float:
    def network(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(ops // _OPS_PER_LAYER):
            x = x + F.softmax(F.layer_norm(x * weight, weight.shape), 0).tanh()
        return x

    torch._dynamo.reset()
    compiled = torch.compile(network, backend=backend, fullgraph=True, dynamic=False)
    return seconds(lambda: compiled(torch.randn(256, 512), torch.randn(512)))


def report() -> None:
    compile_seconds(_OPS_PER_LAYER, "npucc")  # imports are no part of it
    for ops in (500, 5000):
        ours, tracing = (compile_seconds(ops, backend) for backend in ("npucc", "aot_eager"))
        print(f"{ops} ops compile in {ours:.1f} s; torch's tracing alone takes {tracing:.1f} s")
