"""Models with jitkern's attention, experts and linear layers, in 16 bits and FP8, against float32 eager ones."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import jitkern
from jitkern import JitkernError
from jitkern.integrations.transformers import NAME, replace_linears
from tests.integrations.models import (
    FAMILIES,
    as_fp8_checkpoint,
    assert_near,
    eager_model,
    generated_logits,
    padding,
    tokens,
    with_jitkern,
)

LEFT, RIGHT = padding("1" * 20, "0" * 7 + "1" * 13), padding("1" * 11 + "0" * 9, "1" * 20)
POSITIONS = torch.tensor([[*range(9), *range(11)]] * 2)
FP16, FP8 = 0.02, 0.4

# Every token goes to every expert, since rounding could otherwise change the choice.
ALL_EXPERTS = {"num_experts_per_tok": 4}


@pytest.fixture(params=["reference", pytest.param("kernels", marks=pytest.mark.gpu)])
def where(request):
    return request.getfixturevalue("device") if request.param == "kernels" else torch.device("cpu")


def logits_and_gradients(model, ids, **case):
    case = {name: tensor.to(model.device) for name, tensor in case.items()}
    logits = model(ids.to(model.device), use_cache=False, **case).logits
    logits = logits[case["attention_mask"].bool()] if "attention_mask" in case else logits
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(
        zip(("logits", *names), (logits, *torch.autograd.grad(logits.float().sin().sum(), weights)), strict=True)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_forward_and_backward(family, where):
    eager, ids = eager_model(family, **ALL_EXPERTS), tokens(2, 20)
    model = with_jitkern(eager, where)
    for case in {"attention_mask": LEFT}, {"attention_mask": RIGHT}, {"position_ids": POSITIONS}:
        actual, expected = (logits_and_gradients(each, ids, **case) for each in (model, eager))
        for name in expected:
            assert_near(actual[name], expected[name], FP16 if name == "logits" else 5 * FP16, name)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, where):
    eager, ids = eager_model(family, **ALL_EXPERTS), tokens(2, 20)
    model = with_jitkern(eager, where)
    for cache, mask, first in ("dynamic", LEFT, 0), ("static", LEFT, 0), ("dynamic", RIGHT, 1):
        assert_near(*(generated_logits(each, ids, mask, cache)[first:] for each in (model, eager)), FP16)


def test_generate_on_the_kernels(device):
    eager, ids = (
        eager_model("gpt_oss", num_hidden_layers=1, layer_types=["sliding_attention"], **ALL_EXPERTS),
        tokens(2, 8),
    )
    models, mask = (with_jitkern(eager, device), eager), padding("11111111", "00011111")
    assert_near(*(generated_logits(each, ids, mask, "static", steps=2) for each in models), FP16)


@pytest.mark.parametrize(
    ("family", "scale_fmt"), [("llama", "float"), ("qwen3_moe", "float"), ("deepseek_v3", "ue8m0")]
)
def test_a_block_fp8_checkpoint(family, scale_fmt, where):
    eager, ids = eager_model(family, **ALL_EXPERTS), tokens(2, 20)
    model = replace_linears(as_fp8_checkpoint(eager, scale_fmt=scale_fmt).to(where))
    assert_near(*(generated_logits(each, ids, LEFT) for each in (model, eager)), FP8)
    actual, expected = (each(ids.to(each.device)).logits.float().sin().sum() for each in (model, eager))
    actual, expected = (
        torch.autograd.grad(loss, each.model.embed_tokens.weight)[0].flatten().cpu().float()
        for loss, each in ((actual, model), (expected, eager))
    )
    assert torch.cosine_similarity(actual, expected, 0) > 0.95


def test_a_block_fp8_checkpoint_loads_from_a_folder(tmp_path, monkeypatch):
    eager, ids = eager_model("qwen3_moe", **ALL_EXPERTS), tokens(2, 20)
    weights = {name: tensor.contiguous() for name, tensor in as_fp8_checkpoint(eager).state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    eager.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    eager.config.save_pretrained(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    options = {"attn_implementation": NAME, "experts_implementation": NAME, "dtype": torch.bfloat16}
    model = replace_linears(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options))
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float8_e4m3fn
    assert_near(model(ids).logits, eager(ids).logits, FP8)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_experts_follow_the_routers_choice(family, where):
    eager = eager_model(family)
    x, (weights, ids) = 4 * torch.randn(50, 128).half(), torch.rand(50, 4).half().topk(2)  # large enough to be clamped
    ours, theirs = (each.model.layers[1].mlp.experts for each in (with_jitkern(eager, where), eager))
    with torch.no_grad():
        assert_near(ours(x.to(where), ids.to(where), weights.to(where)), theirs(x.float(), ids, weights.float()), 0.005)


def test_a_float32_model_trains_under_autocast(where):
    eager, ids = eager_model("qwen3_moe", **ALL_EXPERTS), tokens(2, 20)
    model, expected = with_jitkern(eager, where, torch.float32), logits_and_gradients(eager, ids)
    with torch.autocast(where.type, torch.float16):
        actual = logits_and_gradients(model, ids)
    for name in expected:
        assert_near(actual[name], expected[name], 5 * FP16, name)


def test_replacing_keeps_parameters_and_checkpoints(tmp_path):
    eager = eager_model("gemma3_text").bfloat16()
    model = copy.deepcopy(eager)
    before = dict(model.named_parameters())
    replace_linears(replace_linears(model))
    assert all(type(each) is jitkern.nn.Linear for each in model.modules() if isinstance(each, torch.nn.Linear))
    assert all(before[name] is weight for name, weight in model.named_parameters())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=NAME)
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", [None, "update", "copy", "hook", "wrap"])
def test_a_gated_mlp_is_one_product_while_that_is_the_same(change, monkeypatch):
    gates, gemm = [], jitkern.gemm
    monkeypatch.setattr(jitkern, "gemm", lambda *args, **named: gates.append(named.get("gate")) or gemm(*args, **named))
    eager, x = eager_model("llama"), torch.randn(2, 5, 128).half()
    ours, theirs = (each.model.layers[0].mlp for each in (with_jitkern(eager), eager))
    ours = copy.deepcopy(ours) if change == "copy" else ours
    with torch.no_grad():
        for mlp in ours, theirs:
            if change == "update":
                mlp.up_proj.weight.mul_(2)
            elif change == "hook":
                mlp.gate_proj.register_forward_hook(lambda module, inputs, output: -output)
            elif change == "wrap":
                mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
        assert_near(ours(x), theirs(x.float()), 0.005)
    assert ("halves" in gates) == (change in (None, "update"))


def test_what_cannot_be_served_is_refused():
    with pytest.raises(JitkernError, match="Qwen3MoeExperts activates them in another way"):
        with_jitkern(eager_model("qwen3_moe", hidden_act="tanh"))(tokens(1, 4))
    model = with_jitkern(eager_model("gpt_oss"))
    model.model.layers[0].mlp.experts.limit = 5.0
    with pytest.raises(JitkernError, match="GptOssExperts activates them in another way"):
        model(tokens(1, 4))
    model = as_fp8_checkpoint(eager_model("llama"))
    model.model.layers[1].mlp.down_proj.block_size = (64, 64)
    with pytest.raises(JitkernError, match=r"weight_block_size \[128, 128\] .* got \(64, 64\)"):
        replace_linears(model)
    assert type(model.lm_head) is torch.nn.Linear
    model = eager_model("llama")
    model.lm_head.forward = torch.nn.Identity().forward
    with pytest.raises(JitkernError, match="cannot replace lm_head: its forward has been wrapped"):
        replace_linears(model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_captured_step_follows_the_cache(family, device):
    """A capture also fails if any layer waits for the GPU."""
    eager, ids = eager_model(family, **ALL_EXPERTS), tokens(2, 24)
    model, whole = with_jitkern(eager, device), torch.nn.functional.pad(LEFT, (0, 4), value=1)
    cache, mask, token = transformers.StaticCache(model.config, 24), whole.to(device), ids[:, 20:21].to(device)
    with torch.no_grad():
        expected = eager(ids, attention_mask=whole).logits
        model(ids[:, :20].to(device), attention_mask=mask[:, :20], past_key_values=cache)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(token, attention_mask=mask, past_key_values=cache).logits
    for position in range(20, 24):
        token.copy_(ids[:, position : position + 1])
        graph.replay()
        assert_near(logits[:, 0], expected[:, position], FP16)


@pytest.mark.gpu
def test_a_captured_pass_over_packed_sequences(device):
    eager, ids = eager_model("gemma2"), tokens(2, 20)
    model, inputs, positions = with_jitkern(eager, device), ids.to(device), torch.zeros_like(POSITIONS, device=device)
    with torch.no_grad():
        model(inputs, position_ids=positions, use_cache=False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(inputs, position_ids=positions, use_cache=False).logits
        positions.copy_(POSITIONS)
        graph.replay()
        assert_near(logits, eager(ids, position_ids=POSITIONS, use_cache=False).logits, FP16)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_torch_compile_takes_a_whole_model(family, where):
    eager, ids = eager_model(family, **ALL_EXPERTS), tokens(2, 20)
    model = with_jitkern(eager, where)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        actual, expected = (each(ids.to(each.device), LEFT.to(each.device)).logits.cpu() for each in (model, eager))
    assert_near(actual[LEFT.bool()], expected[LEFT.bool()], FP16)


@pytest.mark.gpu
def test_generate_compiles_itself_for_a_static_cache(device):
    eager, ids = eager_model("qwen3_moe", num_hidden_layers=1, **ALL_EXPERTS), tokens(2, 20)
    options = {"disable_compile": False, "compile_config": transformers.CompileConfig(fullgraph=True)}
    actual = generated_logits(with_jitkern(eager, device), ids, LEFT, "static", steps=6, **options)
    assert_near(actual, generated_logits(eager, ids, LEFT, "static", steps=6), FP16)
