"""Tiny Hugging Face models, and a different batch for each rank and step."""

import functools

import torch
import transformers as hf

VOCABULARY = 53
_SIZES = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
_ENCODER = _SIZES | {"num_attention_heads": 2}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = _ENCODER | _TOKENS | {"num_key_value_heads": 1}
_SEQ2SEQ = _TOKENS | {"d_model": 24, "decoder_start_token_id": 1}
_SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 37))
}


def _text():
    ids = torch.randint(3, VOCABULARY, (2, 7))
    return {"input_ids": ids, "labels": ids}


def _images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.randint(2, (3,))}


def _spectrogram():
    return {"input_features": torch.randn(2, 5, 12), "labels": _text()["labels"]}


def _waveform():
    return {"input_values": torch.randn(2, 90), "labels": _text()["labels"][:, :3]}


FAMILIES = {
    "gpt2": (hf.GPT2LMHeadModel, _TOKENS | {"n_embd": 24, "n_layer": 2, "n_head": 2}, _text),
    "llama": (hf.LlamaForCausalLM, _DECODER, _text),
    "bert": (hf.BertForMaskedLM, _ENCODER | _TOKENS, _text),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"vocab_size": VOCABULARY, "d_model": 24, "d_kv": 5, "d_ff": 37, "num_layers": 2}
        | {"num_heads": 2, "decoder_start_token_id": 0},
        _text,
    ),
    "bart": (hf.BartForConditionalGeneration, _SEQ2SEQ | {"encoder_layerdrop": 0.4}, _text),
    "vit": (hf.ViTForImageClassification, _ENCODER | {"image_size": 16, "patch_size": 8}, _images),
    "convnext": (
        hf.ConvNextForImageClassification,
        {"num_stages": 2, "hidden_sizes": [5, 7], "depths": [1, 2]},
        _images,
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        _SEQ2SEQ | {"num_mel_bins": 5, "max_source_positions": 6},
        _spectrogram,
    ),
    "wav2vec2": (
        hf.Wav2Vec2ForCTC,
        _ENCODER
        | _TOKENS
        | {"conv_dim": (7, 7), "conv_stride": (2, 2), "conv_kernel": (3, 3), "mask_time_prob": 0}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        | {"ctc_loss_reduction": "mean"},
        _waveform,
    ),
    "mixtral": (
        hf.MixtralForCausalLM,
        _DECODER | {"num_local_experts": 5, "intermediate_size": 28},
        _text,
    ),
    "mamba": (
        hf.MambaForCausalLM,
        _TOKENS | {"hidden_size": 12, "state_size": 3, "num_hidden_layers": 2},
        _text,
    ),
}


def build(family, seed=0, **changes):
    kind, options, _ = FAMILIES[family]
    torch.manual_seed(seed)
    return kind(kind.config_class(**options | changes))


def loss_of(family, model, rank, step):
    torch.manual_seed(100 * step + rank)  # the batch, and then dropout
    return model(**FAMILIES[family][2]()).loss


def train(family, model, optimizer, ranks, steps=2):
    for step in range(steps):
        for rank in ranks:
            (loss_of(family, model, rank, step) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
