"""A transformer block split over the ranks with DTensor, forward and backward, checked against the whole block.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

The ranks share one kernel cache, which may start empty. `--device cpu --backend gloo` runs without GPUs.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import jitkern

Tensor = torch.Tensor

HIDDEN, HEADS, KV_HEADS, DIM, WIDTH = 512, 16, 8, 64, 1024

# Each weight's shape, as torch.nn.Linear stores it, and the dimension that the ranks split.
WEIGHTS = {
    "q": ((HEADS * DIM, HIDDEN), 0),
    "k": ((KV_HEADS * DIM, HIDDEN), 0),
    "v": ((KV_HEADS * DIM, HIDDEN), 0),
    "o": ((HIDDEN, HEADS * DIM), 1),
    "gate_up": ((2 * WIDTH, HIDDEN), 0),
    "down": ((HIDDEN, WIDTH), 1),
}


def block(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """The same code runs on plain tensors and on DTensors, where it takes two all-reduces."""
    q, k, v = (jitkern.gemm(x, weights[name].T).unflatten(-1, (-1, DIM)) for name in "qkv")
    x = x + summed(jitkern.gemm(jitkern.attention(q, k, v, causal=True).flatten(-2), weights["o"].T))
    # Interleaved, so that a rank holds each gate beside the column that it scales.
    hidden = jitkern.gemm(x, weights["gate_up"].T, activation="silu", gate="interleaved")
    return x + summed(jitkern.gemm(hidden, weights["down"].T))


def summed(y: Tensor) -> Tensor:
    return y.redistribute(placements=[Replicate()]) if isinstance(y, DTensor) else y


def results(x: Tensor, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    y = block(x, {name: weight.requires_grad_() for name, weight in weights.items()})
    gradients = torch.autograd.grad(y, list(weights.values()), y.detach())
    return {"output": y.detach()} | {f"gradient of {name}": each for name, each in zip(weights, gradients, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--backend", choices=("nccl", "gloo"), default="nccl", help="gloo lets ranks share a GPU")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(options.backend)
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))

    torch.manual_seed(0)  # so that every rank draws the same, and keeps its own part
    x = torch.randn(2, 96, HIDDEN).to(options.device, torch.bfloat16)
    whole = {name: (torch.randn(shape) * shape[1] ** -0.5).to(x) for name, (shape, _) in WEIGHTS.items()}
    split = {
        name: distribute_tensor(whole[name], mesh, [Shard(WEIGHTS[name][1])], src_data_rank=None) for name in whole
    }

    parallel = results(DTensor.from_local(x, mesh, [Replicate()]), dict(split))
    for name, expected in results(x, whole).items():
        actual = parallel[name]
        assert isinstance(actual, DTensor)
        own = distribute_tensor(expected, mesh, actual.placements, src_data_rank=None).to_local()
        error = (actual.to_local() - own).abs().max() / expected.abs().max()
        print(f"rank {dist.get_rank()}  {name:20} {actual.placements[0]!s:5} error {error:.4f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
