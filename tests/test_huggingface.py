"""Transformers models with attn_implementation="softfuse", beside their eager selves. The weights are seeded."""

import copy

import pytest
import torch
import transformers

from softfuse import huggingface

huggingface.register()

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
TEXT = SIZES | {"vocab_size": 99, "intermediate_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}
DECODERS = {
    "gpt2": TEXT,
    "gemma2": GROUPED | {"attn_logit_softcapping": 1.0},
    "gpt_oss": GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
}


def twins(kind, name, device, **settings):
    eager = kind.from_config(transformers.AutoConfig.for_model(name, **settings), attn_implementation="eager")
    ours = kind.from_config(copy.deepcopy(eager.config), attn_implementation="softfuse")
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def padded_batch(device, left=False):
    mask = torch.arange(20, device=device) < torch.tensor([[20], [13]], device=device)
    return {
        "input_ids": torch.randint(2, 99, (2, 20), device=device),
        "attention_mask": (mask.flip(1) if left else mask).long(),
    }


@pytest.mark.parametrize("name", ["bert", "vit", *DECODERS])
@torch.no_grad()
def test_outputs_and_maps_match_on_real_tokens(device, name):
    settings = {"bert": TEXT, "vit": SIZES | {"image_size": 64, "intermediate_size": 64}} | DECODERS
    models = twins(transformers.AutoModel, name, device, **settings[name])
    inputs = {"pixel_values": torch.randn(2, 3, 64, 64, device=device)} if name == "vit" else padded_batch(device)
    real = inputs["attention_mask"].bool() if name != "vit" else slice(None)
    ours, eager = (model(**inputs, output_attentions=True) for model in models)
    for output in (ours, models[0](**inputs)):
        torch.testing.assert_close(output.last_hidden_state[real], eager.last_hidden_state[real], rtol=1e-3, atol=1e-4)
    assert len(ours.attentions) == 2
    for maps in zip(ours.attentions, eager.attentions, strict=True):
        torch.testing.assert_close(*(each.transpose(1, 2)[real] for each in maps), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("rows", [slice(1), slice(2)])
def test_greedy_text_is_the_same(device, name, rows):
    inputs = {key: value[rows] for key, value in padded_batch(device, left=True).items()}
    models = twins(transformers.AutoModelForCausalLM, name, device, **DECODERS[name])
    assert torch.equal(
        *(model.generate(**inputs, min_new_tokens=8, max_new_tokens=8, do_sample=False) for model in models)
    )


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_training_gives_the_same_gradients(device, dropout):
    inputs, gradients = padded_batch(device), []
    settings = TEXT | {"attention_probs_dropout_prob": dropout, "hidden_dropout_prob": 0.0}
    for model in twins(transformers.AutoModel, "bert", device, **settings):
        torch.manual_seed(1)
        model.train()(**inputs).last_hidden_state[:, :13, 0].sum().backward()
        gradients.append(model.embeddings.word_embeddings.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


def test_an_unknown_argument_is_an_error():
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(TypeError, match="cannot honour cu_seq_lens_q"):
        huggingface.forward(torch.nn.Identity(), q, q, q, None, cu_seq_lens_q=torch.tensor([0, 2, 4]))
