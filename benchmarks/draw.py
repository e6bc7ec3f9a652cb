"""Seeded cases that nobody tuned for: ten real models, split over 1 to 8 ranks, at token counts that are not round."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.case import Workload, label_of, workloads
from benchmarks.grouped import group_sizes
from benchmarks.operands import ITEM_BYTES
from jitkern.fp8 import SCALE_BLOCK

_MOST_TOKENS = 32768
_MOST_MICROSECONDS = 1500  # of a case's limit, which keeps a whole draw to about a minute
_SMALL_CACHE_BYTES = 32e6


class Model(NamedTuple):
    hidden: int
    width: int  # of a dense MLP
    vocabulary: int
    heads: int
    kv_heads: int
    dim: int
    experts: int = 0
    top: int = 0
    expert_width: int = 0
    window: int | None = None

    @property
    def latent(self) -> bool:
        return self.dim == 192


MODELS = {
    "Llama-3.1-8B": Model(4096, 14336, 128256, 32, 8, 128),
    "Llama-3.3-70B": Model(8192, 28672, 128256, 64, 8, 128),
    "Qwen3-32B": Model(5120, 25600, 151936, 64, 8, 128),
    "Qwen3-235B-A22B": Model(4096, 0, 151936, 64, 4, 128, 128, 8, 1536),
    "DeepSeek-V3.1": Model(7168, 18432, 129280, 128, 128, 192, 256, 8, 2048),
    "Kimi-K2": Model(7168, 18432, 163840, 64, 64, 192, 384, 8, 2048),
    "gpt-oss-20b": Model(2880, 0, 201088, 64, 8, 64, 32, 4, 2880, 128),
    "Gemma-3-27B": Model(5376, 21504, 262208, 32, 16, 128, window=1024),
    "Mixtral-8x7B": Model(4096, 0, 32000, 32, 8, 128, 8, 2, 14336),
    "GLM-4.7": Model(5120, 12288, 151552, 96, 8, 128, 160, 8, 1536),
}


class Drawn(NamedTuple):
    suite: str
    spec: dict[str, Any]
    nbytes: float
    flops: float

    @property
    def limit_us(self) -> float:
        return 1.2 + max(self.nbytes / 3e6, self.flops / (1550e6 if self.spec.get("dtype") == "fp8" else 800e6))


class Drawer:
    """Each method draws one case for a model on `tp` ranks, or None where it has no such layer or no peer runs it."""

    def __init__(self, generator: random.Random) -> None:
        self.random = generator
        self.model, self.tp = generator.choice(list(MODELS.values())), generator.choice((1, 2, 4, 8))
        self.heads, self.kv_heads = self.model.heads // self.tp, max(self.model.kv_heads // self.tp, 1)

    def count(self, low: int, high: int) -> int:
        return round(math.exp(self.random.uniform(math.log(low), math.log(high))))

    def dense(self, dtype: str, small: bool) -> Drawn | None:
        hidden, width, vocabulary, _, _, dim, *_ = self.model
        weights = [((self.heads + 2 * self.kv_heads) * dim, hidden), (hidden, self.heads * dim)]
        if self.model.latent:
            weights = [(2112, hidden), (self.heads * 192, 1536), (self.heads * 256, 512), (hidden, self.heads * 128)]
        if width:
            weights += [(2 * width // self.tp, hidden), (hidden, width // self.tp)]
        n, k = self.random.choice([*weights, (vocabulary // self.tp, hidden)])
        m, options = self.count(1, 128) if small else self.count(129, _MOST_TOKENS), {}
        if dtype != "fp8":
            dtype = self.random.choice(("bf16", "bf16", "bf16", "fp16"))
            layout = self.random.choice(("nt", "nt", "nt", "nn") if small else ("nt", "nt", "nn", "tn"))
            m, n, k = (n, k, m) if layout == "tn" else (m, k, n) if layout == "nn" else (m, n, k)
            options = {"layout": layout}
        elif k % SCALE_BLOCK:
            return None
        spec = {"dtype": dtype, "m": m, "n": n, "k": k, **options}
        return Drawn("dense", spec, (m + n) * k * ITEM_BYTES[dtype] + 2 * m * n, 2 * m * n * k)

    def grouped(self, suite: str) -> Drawn | None:
        model, dtype = self.model, self.random.choice(("bf16", "fp8"))
        by_experts = suite == "masked" or self.random.random() < 0.5
        groups = model.experts // (self.tp * self.random.choice((1, 2, 4)) if by_experts else 1)
        width = model.expert_width // (1 if by_experts else self.tp)
        n, k = self.random.choice(((2 * width, model.hidden), (model.hidden, width)))
        if groups < 2 or (dtype == "fp8" and (n | k) % SCALE_BLOCK):
            return None
        rows = self.count(2, 512) if suite == "masked" else self.count(16 if suite == "contiguous" else 128, 8192)
        skew = self.random.choice((0.0, 0.5, 1.0)) if suite == "contiguous" else 0.0
        sizes, size = group_sizes(groups, rows, skew), ITEM_BYTES[dtype]
        if suite == "k_grouped":
            depth = sum(each + -each % SCALE_BLOCK for each in sizes)
            spec = {"dtype": dtype, "groups": groups, "m": n, "n": k, "k": rows}
            return Drawn(suite, spec, (n + k) * depth * size + groups * n * k * 8, 2 * n * k * depth)
        spec = {"dtype": dtype, "groups": groups, "rows": rows, "n": n, "k": k, **({"skew": skew} if skew else {})}
        nbytes = (sum(sizes) + sum(map(bool, sizes)) * n) * k * size + sum(sizes) * n * 2
        return Drawn(suite, spec, nbytes, 2 * sum(sizes) * n * k)

    def experts(self) -> Drawn | None:
        model, tokens = self.model, self.count(1, _MOST_TOKENS)
        hidden, width, count, top = model.hidden, model.expert_width // self.tp, model.experts, model.top
        if not count:
            return None
        read = count * (1 - (1 - top / count) ** tokens)
        spec = {"tokens": tokens, "hidden": hidden, "width": width, "count": count, "top": top}
        return Drawn("experts", spec, (6 * read * width + 4 * tokens) * hidden, 6 * tokens * top * hidden * width)

    def attention(self, direction: str, packed: bool) -> Drawn | None:
        tokens, model, typical = self.count(1024, _MOST_TOKENS), self.model, self.count(64, 8192)
        spec: dict[str, Any] = {"heads": self.heads, "kv_heads": self.kv_heads, "dim": model.dim, "causal": True}
        v_dim, window = 128 if model.latent else model.dim, None
        if packed:
            if model.latent:
                return None
            lengths = self._lengths(max(tokens // typical, 2), typical)
            spec = {"lengths": lengths, **spec}
        else:
            lengths, window = [typical] * max(tokens // typical, 1), self.random.choice((None, model.window))
            rare = {"v_dim": 128} if model.latent else {"window": window} if window else {}
            spec = {"batch": len(lengths), "length": typical, **spec, **rare}
        pairs = sum((length**2 - max(length - (window or length), 0) ** 2) / 2 for length in lengths)
        nbytes = 2 * sum(lengths) * (self.heads + self.kv_heads) * (model.dim + v_dim)
        flops, backward = 2 * pairs * self.heads * (model.dim + v_dim), direction == "bwd"
        suite = "varlen" if packed else "attention"
        return Drawn(suite, {"direction": direction, **spec}, nbytes * (1 + backward), flops * (2.5 if backward else 1))

    def decode(self, small: bool) -> Drawn | None:
        lengths = self._lengths(self.count(1, 256), self.count(256, 32768))
        kv_heads, dim, width = (
            (1, 576, 576) if self.model.latent else (self.kv_heads, self.model.dim, 2 * self.model.dim)
        )
        nbytes, page = 2 * sum(lengths) * kv_heads * width, 64 if self.model.latent else self.random.choice((1, 16, 64))
        if small != (nbytes < _SMALL_CACHE_BYTES):
            return None
        spec = {"lengths": [[1, length] for length in lengths], "heads": self.heads, "kv_heads": kv_heads, "dim": dim}
        return Drawn("decode", {**spec, "page": page}, nbytes, 2 * sum(lengths) * self.heads * (dim + min(dim, 512)))

    def _lengths(self, count: int, median: int) -> list[int]:
        return [max(round(self.random.lognormvariate(math.log(median), 0.8)), 1) for _ in range(count)]


# For each group, its number of cases and how to draw one.
_GROUPS: dict[str, tuple[int, Callable[[Drawer], Drawn | None]]] = {
    "dense-bf16-small": (36, lambda drawer: drawer.dense("bf16", small=True)),
    "dense-bf16-large": (40, lambda drawer: drawer.dense("bf16", small=False)),
    "dense-fp8-small": (28, lambda drawer: drawer.dense("fp8", small=True)),
    "dense-fp8-large": (32, lambda drawer: drawer.dense("fp8", small=False)),
    "contiguous": (26, lambda drawer: drawer.grouped("contiguous")),
    "masked": (18, lambda drawer: drawer.grouped("masked")),
    "k_grouped": (14, lambda drawer: drawer.grouped("k_grouped")),
    "attention-fwd": (20, lambda drawer: drawer.attention("fwd", packed=False)),
    "varlen-fwd": (14, lambda drawer: drawer.attention("fwd", packed=True)),
    "attention-bwd": (16, lambda drawer: drawer.attention("bwd", packed=False)),
    "varlen-bwd": (12, lambda drawer: drawer.attention("bwd", packed=True)),
    "decode-small": (16, lambda drawer: drawer.decode(small=True)),
    "decode-large": (14, lambda drawer: drawer.decode(small=False)),
    "experts": (14, Drawer.experts),
}


def draw(seed: int) -> Iterator[Workload]:
    """300 cases, with no recorded time."""
    for group, (count, one) in _GROUPS.items():
        generator = random.Random(f"{seed} {group}")
        cases: dict[str, Drawn] = {}
        while len(cases) < count:
            if (case := one(Drawer(generator))) and case.limit_us <= _MOST_MICROSECONDS:
                cases[label_of(case.spec)] = case
        for label, case in cases.items():
            yield Workload(case.suite, case.spec, group, label, case.limit_us, None)


def cases_of(suite: str, seed: int | None) -> list[Workload]:
    """Those of a draw, or without a seed those of workloads.json."""
    return workloads(suite) if seed is None else [case for case in draw(seed) if case.suite == suite]
