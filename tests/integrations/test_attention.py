"""attn_implementation="jitkern" against "eager", in float32 on the reference, so that a wrong mask cannot hide."""

import os

import pytest
import torch
import transformers
from transformers.masking_utils import create_causal_mask

import jitkern
from jitkern import JitkernError
from jitkern.integrations.transformers import NAME, replace_linears
from tests.integrations.models import FAMILIES, eager_model, generated_logits, padding, tokens, with_attention

PADDINGS = {
    "none": None,
    "left": padding("111111111111", "000111111111", "000000000001"),
    "right": padding("111111111000", "111111111111", "100000000000"),
    "both": padding("001111111100", "011111111111", "111111110000"),
}
GAPS = padding("110011110111", "111111111111", "000101010101")
PACKED_POSITIONS = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4, 5, 6, 7], [3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0, 1]])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def pair(family, **changes):
    eager = eager_model(family, **changes)
    return with_attention(eager), eager


def kept(tensor, mask):
    return tensor if mask is None else tensor[mask.bool()]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_of_padded_and_packed_batches(family):
    models = pair(family)
    cases = [{"attention_mask": mask} for mask in PADDINGS.values()] + [{"position_ids": PACKED_POSITIONS}]
    for case in cases:
        ids, results = tokens(2 if "position_ids" in case else 3, 12), []
        for model in models:
            logits = kept(model(ids, use_cache=False, **case).logits, case.get("attention_mask"))
            results.append((logits, *torch.autograd.grad(logits.sin().mean(), list(model.parameters()))))
        assert_same(*results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, cache):
    models = pair(family)
    # The short prompt grows past the window, and the others start beyond it.
    for ids, mask in (tokens(2, 4), None), (tokens(3, 12), PADDINGS["left"]):
        assert_same(*(generated_logits(model, ids, mask, cache) for model in models))
    # After padding on the right, the first logits are those of a pad token, and mean nothing.
    assert_same(*(generated_logits(model, ids, PADDINGS["right"], cache)[1:] for model in models))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("family", "mask"), [("gpt_oss", PADDINGS["left"]), ("gpt_oss", None), ("llama", GAPS)])
@pytest.mark.parametrize("cuts", [(2, 12), (3, 5, 6, 9, 12), (12,)])
def test_a_prompt_in_pieces(family, mask, static, cuts):
    ids, results = tokens(3, 12), []
    for model in pair(family):
        cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            pieces = [
                model(ids[:, start:end], attention_mask=mask if mask is None else mask[:, :end], past_key_values=cache)
                for start, end in zip((0, *cuts), cuts, strict=False)
            ]
        results.append(kept(torch.cat([piece.logits for piece in pieces], 1), mask))
    assert_same(*results)


def test_a_collators_offsets_separate_sequences():
    (model, eager), lengths = pair("gemma3_text"), (3, 9, 1)
    parts = [tokens(1, length) for length in lengths]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": part[0].tolist()} for part in parts])
    assert_same(model(**batch).logits, torch.cat([eager(part).logits for part in parts], 1))
    with pytest.raises(JitkernError, match="cu_seq_lens_q cannot be used with padding"):
        model(**batch, attention_mask=padding("0" + "1" * 12))


@pytest.mark.parametrize(
    ("family", "sizes", "mask"),
    [
        ("bert", {"num_hidden_layers": 1}, GAPS),
        ("modernbert", {"num_hidden_layers": 2, "local_attention": 6, "pad_token_id": 0}, PADDINGS["both"]),
    ],
)
def test_encoders(family, sizes, mask):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=96, hidden_size=32, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    eager, ids = transformers.AutoModel.from_config(config, attn_implementation="eager").eval(), tokens(3, 12)
    for each in None, mask:
        assert_same(*(kept(model(ids, attention_mask=each)[0], each) for model in (with_attention(eager), eager)))


def test_cross_attention():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.BartConfig(vocab_size=96, d_model=128, init_std=0.2, forced_eos_token_id=None, **sizes)
    eager = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    ids = tokens(3, 12)
    assert_same(*(generated_logits(model, ids, PADDINGS["right"]) for model in (with_attention(eager), eager)))


def test_steps_of_decoding_go_to_the_decode_kernel(monkeypatch):
    queries, paged_attention = [], jitkern.paged_attention

    def noting(q, *args, **kwargs):
        queries.append(q.shape[1])
        return paged_attention(q, *args, **kwargs)

    monkeypatch.setattr(jitkern, "paged_attention", noting)
    model = with_attention(eager_model("gemma2")).bfloat16()
    for cache in "dynamic", "static":
        generated_logits(model, tokens(3, 12), PADDINGS["left"], cache, steps=3)
    assert queries == [1] * 8  # for two caches, two steps after the prompt and two layers


@pytest.mark.parametrize(
    ("family", "changes", "arguments", "message"),
    [
        ("llama", {}, {"attention_mask": torch.zeros(3, 1, 12, 12)}, r"ready-made .* shape \[3, 1, 12, 12\]"),
        ("llama", {}, {"attention_mask": GAPS[:2]}, r"attention_mask must have shape \[3, keys\]"),
        ("llama", {}, {"output_attentions": True}, "does not support output_attentions"),
        ("llama", {}, {"position_bias": torch.zeros(1)}, "does not support position_bias"),
        ("llama", {"attention_dropout": 0.1}, {}, "has no dropout, got 0.1"),
        ("gemma2", {}, {"attention_mask": GAPS}, "cannot slide a window"),
    ],
)
def test_what_cannot_be_served_is_refused(family, changes, arguments, message):
    with pytest.raises(JitkernError, match=message):
        with_attention(eager_model(family, **changes)).train()(tokens(3, 12), **arguments)


def test_a_mask_function_of_the_models_own_is_refused():
    config, embeddings = with_attention(eager_model("llama")).config, torch.zeros(3, 12, 8)
    with pytest.raises(JitkernError, match="but the model adds or_masks"):
        create_causal_mask(
            config, embeddings, None, past_key_values=None, or_mask_function=lambda *indices: indices[3] == 0
        )


def test_bidirectional_gemma_is_right_or_refused():
    """transformers 5.17 builds its mask from functions of its own, and later versions from the common ones."""
    models, ids = pair("gemma3_text", use_bidirectional_attention=True), tokens(3, 12)
    try:
        logits = [model(ids, use_cache=False).logits for model in models]
    except JitkernError as error:
        assert "but the model adds or_masks" in str(error)
    else:
        assert_same(*logits)


def test_a_pretrained_encoder(device):
    source = os.environ.get("MINILM_FOLDER", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A cat sleeps on the warm windowsill.", "The kitten naps in the sun.", "Bond yields rose."]
    batch = transformers.AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt")
    eager = transformers.AutoModel.from_pretrained(source, attn_implementation="eager", dtype=torch.float32)
    model = transformers.AutoModel.from_pretrained(source, attn_implementation=NAME, dtype=torch.float16)
    replace_linears(model.to(device))
    mask = batch["attention_mask"]
    with torch.no_grad():
        expected, actual = eager(**batch)[0], model(**batch.to(device))[0].float().cpu()
    torch.testing.assert_close(kept(actual, mask), kept(expected, mask), rtol=0.02, atol=0.02)
    cat, kitten, bonds = torch.nn.functional.normalize((actual * mask[..., None]).sum(1))
    assert cat @ kitten > cat @ bonds + 0.3
