"""Small random models, each beside a float32 copy that runs transformers' eager code."""

import copy

import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import jitkern
from jitkern.integrations.transformers import NAME, replace_linears
from tests.support import assert_within

VOCABULARY, WINDOW = 96, 6

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MIXED = {"head_dim": 64, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}

FAMILIES = {
    "llama": {"head_dim": 64},
    "qwen3_moe": {"head_dim": 64, "num_experts": 4, "norm_topk_prob": True, **_EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_MIXED},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48, **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 48, **_MIXED},
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128},
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, **_EXPERTS},
    },
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)


def eager_model(family, **changes):
    """With weights that are exact in 16 bits, and large enough for every bias, sink and mask to matter."""
    model = transformers.AutoModelForCausalLM.from_config(
        config_of(family, **changes), attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" not in name:
                weight.copy_((torch.randn_like(weight) * (1 if "sinks" in name else 0.09)).bfloat16().half())
    return model.eval()


def with_attention(eager):
    model = copy.deepcopy(eager)
    model.set_attn_implementation(NAME)
    return model


def with_jitkern(eager, device="cpu", dtype=torch.float16):
    model = with_attention(eager).to(device, dtype)
    model.set_experts_implementation(NAME)
    return replace_linears(model)


def as_fp8_checkpoint(eager, **options):
    """The model in transformers' FP8 modules. `eager` gets the weights that those stand for."""
    config = transformers.FineGrainedFP8Config(**options)
    model = replace_with_fp8_linear(copy.deepcopy(eager).bfloat16(), ["lm_head"], config)
    state = {name: tensor.bfloat16() for name, tensor in eager.state_dict().items()}
    for name, weight in model.named_parameters():
        if weight.dtype == torch.float8_e4m3fn:
            original = eager.get_parameter(name).detach()
            stored = jitkern.quantize(original, (128, 128), power_of_two=config.scale_fmt == "ue8m0")
            original.copy_(stored.dequantize())
            state[name] = stored.values
            state[f"{name}_scale_inv"] = stored.scales.to(model.get_parameter(f"{name}_scale_inv").dtype)
    model.load_state_dict(state, assign=True)
    model.set_attn_implementation(NAME)
    model.set_experts_implementation(NAME)
    return model.eval()


def assert_near(actual, expected, tolerance, name=""):
    """Each element is within `tolerance` of its own size plus that of a typical one."""
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    assert_within(actual, expected, tolerance * (expected.abs() + expected.square().mean().sqrt()), name or "logits")


def generated_logits(model, ids, mask=None, cache="dynamic", steps=4, **options):
    """Every model is steered to the same tokens, so that a near tie cannot send two of them different ways."""
    result = model.generate(
        ids.to(model.device),
        attention_mask=None if mask is None else mask.to(model.device),
        max_new_tokens=steps,
        prefix_allowed_tokens_fn=lambda row, before: [5 + row + len(before)],
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    return torch.stack(result.logits).cpu()


def tokens(*shape):
    return torch.randint(1, VOCABULARY, shape)


def padding(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])
