"""Hugging Face configs as shapes."""

import json
from functools import partial

import pytest

from jitkern import gemm
from jitkern.shapes.shape import parse
from jitkern.warmup.sources import Deployment, read_sources
from tests.warmup.support import CONFIGS, fp8, meta, missing

pytest.importorskip("transformers")

# Fused QKV, the output projection, fused gate and up, down and the head; then attention.
MODELS = {
    "llama-3.1-8b": ("6144x4096 4096x4096 28672x4096 4096x14336 128256x4096", "heads=32 kv_heads=8 dim=128"),
    "llama-3.3-70b": ("10240x8192 8192x8192 57344x8192 8192x28672 128256x8192", "heads=64 kv_heads=8 dim=128"),
    "qwen3-32b": ("10240x5120 5120x8192 51200x5120 5120x25600 151936x5120", "heads=64 kv_heads=8 dim=128"),
    "qwen3-235b-a22b": ("9216x4096 4096x8192 3072x4096x128 4096x1536x128 151936x4096", "heads=64 kv_heads=4 dim=128"),
    "deepseek-v3": (
        "2112x7168 7168x16384 4096x7168x256 7168x2048x256 129280x7168",
        "heads=128 kv_heads=128 dim=192 v_dim=128",
    ),
    "kimi-k2": (
        "2112x7168 7168x8192 4096x7168x384 7168x2048x384 163840x7168",
        "heads=64 kv_heads=64 dim=192 v_dim=128",
    ),
    "gpt-oss-20b": (
        "5120x2880 2880x4096 5760x2880x32 2880x2880x32 201088x2880",
        "heads=64 kv_heads=8 dim=64 sinks=bf16",
    ),
    "gemma-3-27b": ("8192x5376 5376x4096 43008x5376 5376x21504 262208x5376", "heads=32 kv_heads=16 dim=128"),
    "mixtral-8x7b": ("6144x4096 4096x4096 28672x4096x8 4096x14336x8 32000x4096", "heads=32 kv_heads=8 dim=128"),
    "glm-4.7": ("14336x5120 5120x12288 3072x5120x160 5120x1536x160 151552x5120", "heads=96 kv_heads=8 dim=128"),
}


def read(source, **deployment):
    warnings = []
    return read_sources([str(source)], Deployment(**deployment), warnings.append), warnings


def sizes(shapes):
    products = [shape for shape in shapes if shape.operation.endswith("gemm")]
    return {f"{each.n}x{each.k}" + (f"x{each.groups}" if hasattr(each, "groups") else "") for each in products}


@pytest.fixture
def edited(tmp_path):
    def write(model, **changes):
        (tmp_path / "config.json").write_text(json.dumps(json.loads((CONFIGS / f"{model}.json").read_text()) | changes))
        return tmp_path

    return write


@pytest.mark.parametrize("model", MODELS)
def test_the_published_sizes(model):
    (shapes, warnings), (products, heads) = read(CONFIGS / f"{model}.json"), MODELS[model]
    assert sizes(shapes) >= set(products.split())
    assert parse(f"attention {heads} causal=1") in shapes
    cached = heads.split()[0] + " kv_heads=1 dim=576 v_dim=512" if "v_dim" in heads else heads
    assert parse(f"paged_attention {cached} causal=1 append=bf16") in shapes
    windows = {shape.window for shape in shapes if shape.operation == "attention"}
    assert windows == {None, {"gpt-oss-20b": 127, "gemma-3-27b": 1023}.get(model)}
    assert len(warnings) == {"gpt-oss-20b": 1, "gemma-3-27b": 2}.get(model, 0)


def test_deepseek_on_eight_ranks():
    shapes, _ = read(CONFIGS / "deepseek-v3.json", tp=8)
    attention = "1536x7168 576x7168 2112x7168 3072x1536 4096x512 7168x2048"
    dense, shared = "2304x7168 4608x7168 7168x2304", "256x7168 512x7168 7168x256"
    experts = "256x7168x256 512x7168x256 7168x256x256"
    assert sizes(shape for shape in shapes if shape.dtype == "fp8") == set(
        f"{attention} {dense} {shared} {experts}".split()
    )
    assert sizes(shape for shape in shapes if shape.dtype == "bf16") == {"256x7168", "16160x7168"}
    for text in ("quantize", "quantize power_of_two=1", "grouped_gemm n=512 k=7168 dtype=fp8 groups=256 form=counts"):
        assert parse(text) in shapes


@pytest.mark.parametrize(
    ("tp", "ep", "experts"), [(8, 1, "384x4096x128"), (8, 8, "3072x4096x16"), (8, 2, "768x4096x64")]
)
def test_experts_are_split_and_few_key_heads_are_copied(tp, ep, experts):
    shapes, _ = read(CONFIGS / "qwen3-235b-a22b.json", tp=tp, ep=ep)
    assert sizes(shapes) >= {experts, "1280x4096", "128x4096"}
    assert parse("attention heads=8 kv_heads=1 dim=128 causal=1") in shapes


def test_a_layer_that_cannot_be_mapped_is_named(cli, tmp_path):
    assert "patch_embedding (Conv2d) is not warmed" in read(CONFIGS / "gemma-3-27b.json")[1][0]
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 2}')
    assert parse("gemm n=2304 k=768 layout=nn bias=bf16") in read(tmp_path)[0]
    assert "transformer.h.*.attn.c_attn (Conv1D) is not warmed" in read(tmp_path, tp=2)[1][0]


_BY_TOKEN = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
_BY_TOKEN["input_activations"] = {"type": "float", "num_bits": 8, "strategy": "token"}


@pytest.mark.parametrize(
    ("changes", "dtype", "down"),
    [
        ({"torch_dtype": "float16"}, None, "dtype=fp16"),
        ({"torch_dtype": "float16"}, "fp8", "dtype=fp8 out=fp16"),
        ({"quantization_config": {"quant_method": "fp8"}}, None, "dtype=fp8 a_scales=tensor b_scales=tensor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "bf16", ""),
        ({"quantization_config": {"quant_method": "fp8", "ignored_layers": ["down_proj"]}}, None, ""),
        ({"quantization_config": {"config_groups": {"0": _BY_TOKEN}}}, None, "dtype=fp8 a_scales=row b_scales=column"),
        ({"quantization_config": {"config_groups": {"0": _BY_TOKEN}, "ignore": ["re:.*mlp\\.down.*"]}}, None, ""),
    ],
)
def test_types_come_from_the_config_or_the_option(changes, dtype, down, edited):
    shapes, _ = read(edited("llama-3.1-8b", num_hidden_layers=1, **changes), dtype=dtype)
    assert [shape for shape in shapes if sizes([shape]) == {"4096x14336"}] == [parse(f"gemm n=4096 k=14336 {down}")]


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    source = CONFIGS / "mixtral-8x7b.json"
    (tmp_path / "config.json").write_text(source.read_text().replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    assert read(tmp_path) == read(source)


def test_a_model_id_is_looked_up_in_the_hub_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit, source = tmp_path / "models--some--model", "0" * 40, CONFIGS / "llama-3.1-8b.json"
    for path, text in ((f"snapshots/{commit}/config.json", source.read_text()), ("refs/main", commit)):
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    assert read("some/model") == read(source)
    assert "some/other: no such file, and the Hugging Face Hub" in cli("warmup", "some/other", status=1).err


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_hidden_layers": 10**9}, (), "num_hidden_layers must be at most 4096"),
        ({"num_hidden_layers": 0}, (), "num_hidden_layers must be at least 1"),
        ({"hidden_size": "wide"}, (), "hidden_size"),
        ({"intermediate_size": -1}, (), "cannot build this model"),
        ({"intermediate_size": 0}, (), "n must be"),
        ({"vocab_size": 10**12}, (), "n must be"),
        ({"num_key_value_heads": 5}, (), "must divide the 32 attention heads"),
        ({"model_type": "[bold]new", "architectures": None}, (), "model_type '[bold]new'"),
        ({"quantization_config": "fp8"}, (), "quantization_config must be an object"),
        ({}, ("--tp", 3), "--tp must divide"),
        ({}, ("--ep", 3), "--ep 3 must divide the 8 experts"),
        ({}, ("--tp", 4, "--ep", 6), "must divide the other"),
    ],
)
def test_an_absurd_model_gets_one_line(changes, options, message, edited, cli):
    printed = cli("warmup", edited("mixtral-8x7b", **changes), *options, status=1)
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_a_warmed_model_serves_every_count(cli, quick_compiler):
    arguments = "warmup", CONFIGS / "llama-3.1-8b.json", "--tp", 4, "--dtype", "fp8", "--max-tokens", 200, "--json"
    first = cli(*arguments).json
    for n, k in (1536, 4096), (4096, 1024), (7168, 4096), (4096, 3584):
        w = fp8(n, k, block=(128, 128)).mT
        assert not any(missing(partial(gemm, meta(tokens, k), w)) for tokens in range(1, 201))
    second = cli(*arguments).json
    assert (second["compiled"], second["cached"], second["bytes"]) == (0, len(quick_compiler), first["bytes"])
