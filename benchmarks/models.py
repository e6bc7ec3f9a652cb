"""Whole transformers models with jitkern, beside the same models as transformers runs them."""

import argparse
import copy
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.initialization import no_init_weights
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.timing import side_stream
from jitkern.integrations.transformers import NAME, replace_linears

CONFIGS = Path(__file__).parent / "configs"
LAYERS = {"qwen3-30b-a3b": 16, "llama-3.1-8b": 8}
TOKENS, CACHED = 4096, 2048

_TURNS, _DECODE_STEPS = 5, 8
_CAPACITY = CACHED + 128
_MOST_ERROR = 0.1  # of the median token's logits, between two 16-bit runs

# transformers builds a full mask inside a capture. With no mask function registered it builds none, which is its best.
_UNMASKED = "unmasked"
transformers.AttentionInterface.register(_UNMASKED, sdpa_attention_forward)

# Makes one step, and gives its logits.
Step = Callable[[], torch.Tensor]


class Contender(NamedTuple):
    model: Any
    backend: SDPBackend | None = None


class Phase(NamedTuple):
    kind: str
    batch: int
    graphed: bool

    def __str__(self) -> str:
        return f"{self.kind} batch={self.batch} {'graph' if self.graphed else 'eager'}"


PHASES = [
    Phase(kind, batch, graphed)
    for kind, batch in (("prefill", 1), ("training", 1), ("decode", 1), ("decode", 32))
    for graphed in (False, True)
]


def build(name: str, layers: int, device: str = "cuda") -> Any:
    """Embeddings are large beside what the layers add, so that tokens stay distinct and spread over the experts."""
    values = json.loads((CONFIGS / f"{name}.json").read_text()) | {"num_hidden_layers": layers}
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    for key, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1 if "embed" in key else 0.01)
    return model


def variant(model: Any, attention: str, experts: str) -> Any:
    """Another model on the same weights."""
    other = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    other.config._attn_implementation, other.config._experts_implementation = attention, experts
    return other


def contenders(model: Any, phase: Phase) -> dict[str, Contender]:
    found = {NAME: Contender(replace_linears(variant(model, NAME, NAME)))}
    masked = phase.kind == "decode" and phase.graphed  # a static cache needs its mask, which FlashAttention-2 refuses
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION}
    backends |= {"efficient": SDPBackend.EFFICIENT_ATTENTION} if masked else {"fa2": SDPBackend.FLASH_ATTENTION}
    has_experts = hasattr(model.config, "num_experts")
    for experts in ("grouped_mm", "batched_mm") if has_experts and phase.kind == "decode" else ("grouped_mm",):
        stock = variant(model, "sdpa" if masked else _UNMASKED, experts)
        for name, backend in backends.items():
            found[f"{name}+{experts}" if has_experts else name] = Contender(stock, backend)
    return found


def step_of(contender: Contender, phase: Phase) -> Step:
    model, config = contender.model, contender.model.config
    generator = torch.Generator(model.device).manual_seed(0)
    shape = phase.batch, 1 if phase.kind == "decode" else TOKENS
    ids = torch.randint(config.vocab_size, shape, generator=generator, device=model.device)
    options: dict[str, Any] = {"logits_to_keep": 1}
    if phase.kind == "training":
        options = {"labels": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    elif phase.kind == "decode":
        cache = transformers.StaticCache(config, _CAPACITY) if phase.graphed else transformers.DynamicCache()
        shape_of_cache = 2, phase.batch, config.num_key_value_heads, CACHED, config.head_dim
        past = torch.randn(shape_of_cache, generator=generator, dtype=model.dtype, device=model.device)
        for layer in range(config.num_hidden_layers):
            cache.update(*past, layer)
        options["past_key_values"] = cache
    backend = partial(sdpa_kernel, contender.backend) if contender.backend else nullcontext

    def step() -> torch.Tensor:
        with backend(), torch.set_grad_enabled(phase.kind == "training"):
            result = model(ids, **options)
            if phase.kind == "training":
                result.loss.backward()
                model.zero_grad()
        return result.logits[:, -16:].detach().flatten(0, 1).float()  # type: ignore[no-any-return]

    return step


def captured(step: Step, pool: Any) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    step()
    graph.capture_end()
    return graph.replay


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def checked_error(steps: Mapping[str, Step]) -> float:
    """Makes each contender's first step, and holds jitkern's logits against those of transformers."""
    ours, stock, *_ = (step() for step in steps.values())
    error = float(((ours - stock).norm(dim=-1) / stock.norm(dim=-1)).median())
    if not error < _MOST_ERROR:
        raise AssertionError(f"the logits differ from those of transformers by {error:.3f}")
    return error


def measure(model: Any, phase: Phase) -> tuple[dict[str, float], float]:
    """The median milliseconds of each contender's step, and the error."""
    steps = {name: step_of(contender, phase) for name, contender in contenders(model, phase).items()}
    error = checked_error(steps)
    runs: Mapping[str, Callable[[], object]] = steps
    if phase.graphed:
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        runs = {name: captured(step, pool) for name, step in steps.items()}
    # Short steps are noisy, so they get more tries, and more of their contenders go on to be timed in turns.
    tries, margin, repeats = (2, 1.25, _DECODE_STEPS) if phase.kind == "decode" else (1, 1.02, 1)
    trial = {name: min(milliseconds(run, 1) for _ in range(tries)) for name, run in runs.items()}
    best = min(time for name, time in trial.items() if name != NAME)
    close = {name: run for name, run in runs.items() if name == NAME or trial[name] < margin * best}
    turns = [{name: milliseconds(run, repeats) for name, run in close.items()} for _ in range(_TURNS)]
    return trial | {name: median(turn[name] for turn in turns) for name in close}, error


def lines(name: str, layers: int, phases: list[Phase]) -> Iterator[str]:
    model = build(name, layers)
    for phase in phases:
        times, error = measure(model, phase)
        torch.cuda.empty_cache()
        ours, stock = times.pop(NAME), sorted(times, key=times.__getitem__)
        others = ", ".join(f"{each} {times[each]:.2f}" for each in stock)
        ratio = times[stock[0]] / ours
        yield f"| {name}, {layers} layers | {phase} | {ours:.2f} | {ratio:.2f} | {others} | {error:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--model", choices=LAYERS, help="default: both")
    parser.add_argument("--layers", type=int, help=f"default: {LAYERS}")
    parser.add_argument("--match", default="", help="only the phases whose name holds this, such as 'decode batch=1'")
    options = parser.parse_args()
    print(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Model | Step | jitkern, ms | Ratio | transformers, ms | Error |\n|---|---|---|---|---|---|")
    phases = [phase for phase in PHASES if options.match in str(phase)]
    with torch.cuda.stream(side_stream()):
        for name in [options.model] if options.model else LAYERS:
            for line in lines(name, options.layers or LAYERS[name], phases):
                print(line, flush=True)


if __name__ == "__main__":
    main()
