"""Tiny, seeded, random instances of the text decoders in transformers' causal-LM auto mapping."""

import dataclasses
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ghostprefix.training.tokenizer import save_sentencepiece

# Multimodal wrappers, drafters, byte patchers, aliases, BERT-style encoders, halves of seq2seq models.
_SKIP = """blt dots3_note emu3 fuyu gemma3 gemma3n gemma4 gemma4_assistant gemma4_unified git got_ocr2
gemma4_unified_assistant llama4 mllama moshi moss_transcribe_diarize musicgen musicgen_melody gpt-sw3
phi4_multimodal qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe bert bert-generation big_bird camembert
data2vec-text electra ernie megatron-bert reformer rembert roberta roberta-prelayernorm roc_bert roformer
xlm xlm-roberta xlm-roberta-xl xlnet xmod cpmant bart bigbird_pegasus blenderbot blenderbot-small marian
mbart mvp pegasus plbart prophetnet trocr whisper""".split()
MODEL_TYPES: list[str] = [t for t in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if t not in _SKIP]

# Value -> the config fields that get it, where the family declares them.
_SIZES: dict[int, str] = {
    0: "pad_token_id",
    1: """bos_token_id n_group topk_group n_groups num_expert_group first_k_dense_replace num_dense_layers
        attn_layer_offset""",
    2: """eos_token_id num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_k moe_topk linear_num_key_heads attn_layer_period max_window_layers index_n_heads o_groups""",
    4: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads
        attention_heads swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        zero_expert_num linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads rotary_dim
        sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        chunk_size mamba_chunk_size index_topk keep_window_size""",
    8: """qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size ssm_state_size
        hidden_size_per_layer_input""",
    16: """head_dim swa_head_dim global_head_dim v_head_dim kv_channels kv_lora_rank q_lora_rank o_lora_rank
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim
        hc_lowrank""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mamba_head_dim
        expert_ffn_hidden_size moe_shared_expert_intermediate_size shared_experts_intermediate_size""",
    64: "hidden_size n_embd d_model max_position_embeddings n_positions max_seq_len",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size dff
        ffn_dim ffn_hidden_size mlp_only_intermediate_size vocab_size vocab_size_per_layer_input
        unpadded_vocab_size""",
}
_SMALL: dict[str, int] = {name: size for size, names in _SIZES.items() for name in names.split()}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MIXED = ["sliding_attention", "full_attention"] * 2
_BLOCKS = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 4, "indexer_compress_ratio": 2}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": _MIXED,
        "rope_parameters": {kind: _ROPE | {"mrope_section": [3, 3, 2]} for kind in _MIXED},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "falcon_h1": {"embedding_multiplier": 2.0},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 2},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "laguna": {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "mamba2": {"head_dim": 32},
    "mellum": {"layer_types": _MIXED},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "modernbert-decoder": {"local_attention": 8},
    "qwen4_exp_text": _BLOCKS,
    "qwen4_moe_text": _BLOCKS,
    "qwen4_text": _BLOCKS,
    "xlstm": {"qk_dim_factor": 1.0},
    "zaya": {"num_experts_per_tok": 1},
}
_FLOAT32: list[str] = ["inkling2_loop_text", "inkling2_text", "xglm"]  # these fail in float64
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
if IS_TRANSFORMERS_4:
    _FLOAT32 += ["deepseek_v3", "dots1", "ernie4_5_moe", "glm4_moe", "longcat_flash"]

TEXT = topics["execmodel"] + topics["exceptions"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def config_fields(model_type: str) -> list[str]:
    cls = CONFIG_MAPPING[model_type]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return [name for name in inspect.signature(cls).parameters if name != "kwargs"]  # transformers 4


def _settings(model_type: str) -> dict[str, Any]:
    cls = CONFIG_MAPPING[model_type]
    default, fields = cls(), config_fields(model_type)
    settings: dict[str, Any] = {name: _SMALL[name] for name in fields if name in _SMALL}
    for name in fields:
        value = vars(default).get(name)
        if ("drop" in name or "jitter" in name) and isinstance(value, float):
            settings[name] = 0.0
        elif name in ("layer_types", "mlp_layer_types", "layers_block_type") and value:
            kinds = list(dict.fromkeys(value))  # keep every kind of layer
            settings[name] = (kinds * 4)[:4]
    if "kv_lora_rank" in fields:  # latent attention has no grouped heads and derives head_dim
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    if "use_sliding_window" in fields:
        settings["use_sliding_window"] = True
        settings.pop("layer_types", None)
    return settings | _SPECIAL.get(model_type, {})


def tiny(
    model_type: str, *, backend: str = "eager", head: Any = AutoModelForCausalLM, **overrides: Any
) -> PreTrainedModel:
    """An eval-mode model whose biases and norm weights are all non-trivial."""
    config = CONFIG_MAPPING[model_type](**_settings(model_type) | overrides)
    backends = {"attn_implementation": backend}
    if hasattr(config, "_experts_implementation"):
        backends["experts_implementation"] = "eager"
    with torch.device("meta"):
        size = head.from_config(config, **backends).num_parameters()
    if size > 20_000_000:
        raise ValueError(f"{model_type} has {size:,} parameters: not tiny")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = head.from_config(config, **backends)
        for name, parameter in model.named_parameters():
            if parameter.ndim < 2 or "bias" in name or "norm" in name.rpartition(".")[0].rpartition(".")[2]:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=0.1)
        for name, buffer in model.named_buffers():
            if name.endswith("_bias") and buffer.is_floating_point():  # router biases
                buffer.add_(torch.randn_like(buffer), alpha=0.05)
    return model.to(torch.float32 if model_type in _FLOAT32 else torch.float64).eval()


def byte_level_tokenizer() -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=320, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, chat_template=CHAT_TEMPLATE, model_input_names=inputs, **special
    )


def fingerprint(model: torch.nn.Module) -> Any:
    """All that wrapping or verifying could leave behind."""
    modules = [
        (sorted(vars(m)), m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()
    ]
    tensors = [
        (name, t.dtype, t.shape, hash(tuple(t.flatten().tolist())), t.grad is None, t.requires_grad)
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


def sentencepiece_tokenizer(folder: Path) -> Any:
    """LLaMA's kind: it puts a BOS first. `folder` gets its `tokenizer.model`, and no `tokenizer.json`."""
    save_sentencepiece(TEXT.splitlines(), 400, folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return AutoTokenizer.from_pretrained(folder)
