"""Widely used `transformers` architectures at tiny size, each with a batch and a loss."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers

VOCABULARY, LENGTHS, CLASSES = 61, (9, 5, 7, 4), 3
EXAMPLES = len(LENGTHS)

# Configs name their sizes differently. Each takes those of these names that it has.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size": 16,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner": 24,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 8,
    "num_hidden_layers n_layer n_layers num_layers": 2,
    "encoder_layers decoder_layers num_decoder_layers": 1,
    "num_attention_heads n_head n_heads num_heads": 2,
    "encoder_attention_heads decoder_attention_heads num_key_value_heads": 2,
    "head_dim d_kv": 8,
    "num_experts num_local_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings n_positions max_target_positions": 32,
    "sliding_window": 4,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
}


def padding_mask(lengths=LENGTHS):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def text():
    mask = padding_mask()
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classes():
    return {"labels": torch.arange(EXAMPLES) % CLASSES}


def labelled_text():
    return text() | classes()


def images():
    return {"pixel_values": torch.randn(EXAMPLES, 3, 16, 16)} | classes()


def waveforms():
    mask = padding_mask([20 * length for length in LENGTHS])
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask} | classes()


def spectrograms():
    return {"input_values": torch.randn(EXAMPLES, 16, 8)} | classes()


def transcribed_speech():
    return {"input_features": torch.randn(EXAMPLES, 8, 16), "labels": text()["labels"]}


def captioned_images():
    batch = text()
    batch["input_ids"][:, 0] = VOCABULARY  # where the image's one patch goes
    return images() | batch


def prompted_images():
    """PaliGemma's processor also says where the prompt ends."""
    return captioned_images() | {
        "token_type_ids": padding_mask() * (torch.arange(max(LENGTHS)) > 1)
    }


def token_mean(logits, labels):
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return each.view(labels.shape).sum(1) / (labels != -100).sum(1)


def logits_of(model, batch):
    return model(**{name: value for name, value in batch.items() if name != "labels"}).logits


def next_token(model, batch):
    return token_mean(logits_of(model, batch)[:, :-1], batch["labels"][:, 1:])


def target_tokens(model, batch):
    return token_mean(model(**batch).logits, batch["labels"])


def one_class(model, batch):
    return F.cross_entropy(logits_of(model, batch), batch["labels"], reduction="none")


@dataclass(frozen=True)
class Task:
    head: str
    batch: Callable
    losses_of: Callable


LANGUAGE = Task("CausalLM", text, next_token)
TEXT_CLASS = Task("SequenceClassification", labelled_text, one_class)
TEXT_TO_TEXT = Task("Seq2SeqLM", text, target_tokens)
IMAGE_CLASS = Task("ImageClassification", images, one_class)
IMAGE_TO_TEXT = Task("ImageTextToText", captioned_images, next_token)
PROMPT_TO_TEXT = Task("ImageTextToText", prompted_images, next_token)
SOUND_CLASS = Task("AudioClassification", waveforms, one_class)
SPECTROGRAM_CLASS = Task("AudioClassification", spectrograms, one_class)
SPEECH_TO_TEXT = Task("SpeechSeq2Seq", transcribed_speech, target_tokens)


@dataclass(frozen=True)
class Architecture:
    family: str
    task: Task
    model_type: str
    changes: dict = field(default_factory=dict)

    def config(self):
        kind = transformers.CONFIG_MAPPING[self.model_type]
        known = inspect.signature(kind).parameters
        sizes = {name: size for names, size in SIZES.items() for name in names.split()}
        given = {name: size for name, size in sizes.items() if name in known}
        given |= {name: 0.0 for name in known if is_dropout(name, known[name].default)}
        config = kind(**given | self.changes)
        config.num_labels, config.use_cache, config.pad_token_id = CLASSES, False, 0
        return config

    def model(self, **options):
        torch.manual_seed(0)
        auto = getattr(transformers, f"AutoModelFor{self.task.head}")
        return auto.from_config(self.config(), **options).train()


def is_dropout(name, default):
    return ("drop" in name or "jitter" in name) and isinstance(default, float)


def family(name, task, plain, **changed):
    every = {model_type: {} for model_type in plain.split()} | changed
    return {kind: Architecture(name, task, kind, changes) for kind, changes in every.items()}


GROUPED = {"num_key_value_heads": 1}
LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "head_dim": 4,
}
DELTA_NET = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
PATCHES = {"image_size": 16, "patch_size": 4}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
WINDOWS = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
PAIR = {
    "image_token_index": VOCABULARY,
    "text_config": TOWER
    | {"vocab_size": VOCABULARY + 1, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False},
    "vision_config": TOWER | {"image_size": 16, "patch_size": 16, "projection_dim": 16},
}
WAVE = {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "mask_time_prob": 0.0,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 8,
}

ARCHITECTURES = {
    **family(
        "decoder",
        LANGUAGE,
        "gpt2 gpt_neox opt bloom falcon phi gemma gemma2 gemma3_text olmo2 granite cohere "
        "starcoder2 stablelm smollm3 glm4 gpt_bigcode",
        llama=GROUPED | {"tie_word_embeddings": True},
        mistral=GROUPED,
        qwen2=GROUPED,
        qwen3=GROUPED,
        phi3={"original_max_position_embeddings": 32},
        gptj={"rotary_dim": 4},
        gpt_neo={"attention_types": [[["global", "local"], 1]], "window_size": 4},
    ),
    **family(
        "encoder",
        TEXT_CLASS,
        "bert roberta xlm-roberta distilbert albert electra mpnet",
        modernbert={"cls_token_id": 1, "sep_token_id": 2, "local_attention": 4},
        esm={"position_embedding_type": "rotary", "mask_token_id": 3},
        xlnet={"d_head": 8},
        longformer={"attention_window": 4},
        **{"deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}},
    ),
    **family(
        "encoder-decoder",
        TEXT_TO_TEXT,
        "mt5 umt5 bart mbart pegasus m2m_100 blenderbot",
        t5={"decoder_start_token_id": 0},
        marian={"decoder_vocab_size": VOCABULARY},
    ),
    **family(
        "mixture of experts",
        LANGUAGE,
        "mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe phimoe",
        llama4_text={"intermediate_size_mlp": 24, "attention_chunk_size": 4},
        glm4_moe={"first_k_dense_replace": 1},
        deepseek_v2=LATENT,
        deepseek_v3=LATENT,
    ),
    **family(
        "mixture of experts",
        TEXT_TO_TEXT,
        "",
        switch_transformers={
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "decoder_start_token_id": 0,
        },
    ),
    **family(
        "vision",
        IMAGE_CLASS,
        "",
        vit=PATCHES,
        deit=PATCHES | {"architectures": ["DeiTForImageClassification"]},
        clip={"vision_config": TOWER | PATCHES, "text_config": TOWER},
        siglip={"vision_config": TOWER | PATCHES, "text_config": TOWER},
        dinov2=PATCHES,
        beit=PATCHES | {"use_relative_position_bias": True},
        swin=WINDOWS | {"depths": [2, 1], "num_heads": [2, 2]},
        convnext=STAGES,
        convnextv2=STAGES,
        resnet={"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        mobilenet_v1={"image_size": 16, "depth_multiplier": 0.02, "tf_padding": False},
        segformer={
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [8, 16],
            "num_attention_heads": [1, 2],
            "sr_ratios": [2, 1],
            "mlp_ratios": [2, 2],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
        },
    ),
    **family(
        "vision and language",
        IMAGE_TO_TEXT,
        "",
        llava=PAIR,
        gemma3=PAIR | {"mm_tokens_per_image": 1},
    ),
    **family(
        "vision and language",
        PROMPT_TO_TEXT,
        "",
        paligemma=PAIR | {"projection_dim": 16, "hidden_size": 16},
    ),
    **family("audio", SOUND_CLASS, "", wav2vec2=WAVE, hubert=WAVE, wavlm=WAVE),
    **family(
        "audio",
        SPECTROGRAM_CLASS,
        "",
        **{"audio-spectrogram-transformer": {"patch_size": 4, "max_length": 16, "num_mel_bins": 8}},
    ),
    **family("audio", SPEECH_TO_TEXT, "", whisper={"num_mel_bins": 8, "max_source_positions": 8}),
    **family(
        "state-space or linear attention",
        LANGUAGE,
        "",
        mamba={"state_size": 4, "num_hidden_layers": 1},
        falcon_mamba={"state_size": 4, "num_hidden_layers": 1},
        mamba2={"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 4},
        jamba={"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        bamba=MAMBA_2 | {"attn_layer_indices": [1]},
        lfm2={"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        qwen3_next=DELTA_NET,
        qwen3_5_text=DELTA_NET,
        rwkv={"context_length": 32},
    ),
}
