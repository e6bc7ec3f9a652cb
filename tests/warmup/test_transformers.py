"""After `jitkern warmup` on its config, a model that runs through the integration compiles nothing."""

import json

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import jitkern.runtime.device
from jitkern import CacheMissError
from jitkern.integrations.transformers import NAME, replace_linears
from jitkern.runtime import cache
from jitkern.runtime.tensor_map import MAP_BYTES
from tests.emulator import forget_warm_calls
from tests.warmup.support import CONFIGS, ROOT, meta

MOST = 128
MODELS = {
    "llama": (CONFIGS / "llama-3.1-8b.json", {"num_hidden_layers": 1}),
    "qwen": (ROOT / "benchmarks/configs/qwen3-30b-a3b.json", {"num_hidden_layers": 1}),
    "gpt-oss": (CONFIGS / "gpt-oss-20b.json", {"num_hidden_layers": 2, "layer_types": None}),
    "deepseek": (CONFIGS / "deepseek-v3.json", {"num_hidden_layers": 2, "first_k_dense_replace": 1}),
}


class IdleGpu:
    """Loads each kernel as a GPU does, and runs none."""

    sms = 132

    def encode(self, map_):
        return bytes(MAP_BYTES)

    def load(self, kernel):
        cache.cubin_for_launch(kernel)
        return lambda *launch: None


@pytest.fixture
def serving(monkeypatch):
    """Meta tensors take the kernels' path, where a miss is an error."""
    gpu = IdleGpu()
    monkeypatch.setattr(jitkern.runtime.device, "device_for", lambda where: gpu)
    monkeypatch.setenv("JITKERN_ON_MISS", "error")
    forget_warm_calls()
    yield
    forget_warm_calls()


def build(values):
    quantization = values.pop("quantization_config", {})
    config = transformers.AutoConfig.for_model(**values)
    with torch.device("meta"):
        options = {"attn_implementation": NAME, "experts_implementation": NAME, "dtype": torch.bfloat16}
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    if quantization.get("quant_method") == "fp8":
        replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    return replace_linears(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_warmed_model_compiles_nothing(name, serving, cli, quick_compiler, tmp_path):
    path, changes = MODELS[name]
    values = json.loads(path.read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(values))
    model = build(values)
    with pytest.raises(CacheMissError):
        model(meta(1, 5, dtype=torch.int64))

    cli("warmup", tmp_path, "--training", "--max-tokens", MOST, "--sms", IdleGpu.sms)
    for batch, length in (1, 1), (1, 3), (2, 9), (7, 5), (20, 2), (1, MOST - 3):
        ids = meta(batch, length, dtype=torch.int64)
        model(ids, labels=ids).loss.backward()
        with torch.no_grad():
            past = model(ids, logits_to_keep=1).past_key_values
            for step in 1, 2:
                model(ids[:, :step], past_key_values=past)
