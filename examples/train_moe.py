"""Train one small mixture of experts three ways, from the same weights on the same batches, and print the losses.

The model learns a made-up language in which each pair of words makes a few next words likely. That is a table to
memorise, which only the experts have room for. Parameters are float32, under autocast to BF16.
"""

import argparse
from statistics import mean

import torch
from torch.nn import functional

import jitkern

Tensor = torch.Tensor

RECIPES = ("torch", "bf16", "fp8")
TOP = 2
REPORTS = 6


class Experts(torch.nn.Module):
    def __init__(self, hidden: int, count: int, recipe: str) -> None:
        super().__init__()
        self.recipe, self.router = recipe, torch.nn.Linear(hidden, count, bias=False)
        self.gate_up = torch.nn.Parameter(torch.randn(count, 2 * hidden, hidden) * hidden**-0.5)
        self.down = torch.nn.Parameter(torch.randn(count, hidden, hidden) * hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        logits, ids = self.router(x).topk(TOP)
        shares = logits.softmax(-1)
        if self.recipe != "torch":
            return jitkern.moe(x, self.gate_up.mT, self.down.mT, ids, shares, fp8=self.recipe == "fp8")
        # Every expert on every token, most with a share of zero: wasteful, but short.
        gate, up = (x @ self.gate_up.mT).chunk(2, -1)
        every_share = shares.new_zeros(len(x), len(self.down)).scatter(1, ids, shares)
        y: Tensor = functional.silu(gate) * up @ self.down.mT
        return torch.sum(y.float() * every_share.T[..., None], 0)


class Model(torch.nn.Module):
    def __init__(self, words: int, hidden: int, experts: int, recipe: str) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(words, hidden // 2)
        self.mix: torch.nn.Linear = torch.nn.Linear(hidden, hidden)
        self.blocks = torch.nn.ModuleList(Experts(hidden, experts, recipe) for _ in range(2))
        self.head: torch.nn.Linear = torch.nn.Linear(hidden, words)
        if recipe != "torch":
            self.mix = jitkern.nn.Linear.from_torch(self.mix, fp8=recipe == "fp8")
            self.head = jitkern.nn.Linear.from_torch(self.head)  # routers and the head usually stay in 16 bits

    def forward(self, pairs: Tensor) -> Tensor:
        x = self.mix(self.embedding(pairs).flatten(1)).float()
        for block in self.blocks:
            x = x + block(functional.rms_norm(x, x.shape[1:]))
        return self.head.forward(functional.rms_norm(x, x.shape[1:]))


def train(recipe: str, options: argparse.Namespace) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    device, words = torch.device(options.device), options.words
    language = torch.randn(words, words, words).mul(4).softmax(-1).to(device)
    model = Model(words, options.hidden, options.experts, recipe).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, options.steps)
    losses = []
    for pairs in torch.randint(words, (options.steps, options.tokens, 2)).to(device):
        with torch.autocast(device.type, torch.bfloat16):
            loss = functional.cross_entropy(model(pairs), language[pairs[:, 0], pairs[:, 1]])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"steps": 300, "tokens": 2048, "words": 128, "hidden": 256, "experts": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    curves = [train(recipe, options) for recipe in RECIPES]
    print("steps", *(f"{recipe:>7}" for recipe in RECIPES))
    period = max(options.steps // REPORTS, 1)
    for end in range(period, options.steps + 1, period):
        print(f"{end:5}", *(f"{mean(curve[end - period : end]):7.4f}" for curve in curves))


if __name__ == "__main__":
    main()
