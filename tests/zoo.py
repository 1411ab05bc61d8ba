"""Tiny, seeded, random instances of the types in four of transformers' auto mappings."""

import copy
import dataclasses
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto import modeling_auto as names

from ghostprefix.ghost.transformers import tested
from ghostprefix.training.experiment.start import save_sentencepiece

_MAPPINGS = {
    "image-text-to-text": (AutoModelForImageTextToText, names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "masked-LM": (AutoModelForMaskedLM, names.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "image-classification": (AutoModelForImageClassification, names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
    "causal-LM": (AutoModelForCausalLM, names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
}
LISTS: dict[str, list[str]] = {kind: sorted(types) for kind, (_, types) in _MAPPINGS.items()}
# A type in several lists is built with the first one's head.
HEADS: dict[str, Any] = {name: head for head, types in reversed(_MAPPINGS.values()) for name in types}
MODEL_TYPES: list[str] = sorted(HEADS)
EXACT_DECODERS: list[str] = sorted(tested.tested_types() & HEADS.keys() - set(tested._OTHERS_SINCE_5_27.split()))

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
_OTHER_SIZES = {
    2: "depth",
    4: "patch_size num_heads",
    16: "image_size",
    64: """dim embed_dim embedding_size out_hidden_size projection_dim projector_hidden_size emb_dim mm_hidden_size
        text_hidden_size""",
    96: "hidden_dim mlp_dim",
}
_OF_OTHERS = {name: size for size, names in _OTHER_SIZES.items() for name in names.split()}
_SECTIONS = dict.fromkeys("qwen2_vl_text qwen2_5_vl_text paddleocr_vl_text glm4v_text glm_ocr_text".split(), (2, 3, 3))
_SECTIONS |= {"glm4v_moe_text": (2, 1, 1)}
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
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"embedding_multiplier": 2.0},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "luke": {"entity_vocab_size": 9},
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
    "qwen2_5_vl_vision": {"window_size": 16},
    "qwen4_exp_text": _BLOCKS,
    "qwen4_moe_text": _BLOCKS,
    "qwen4_text": _BLOCKS,
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
_FLOAT32: list[str] = ["inkling2_loop_text", "inkling2_text", "xglm"]  # these fail in float64
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
if IS_TRANSFORMERS_4:
    _FLOAT32 += ["deepseek_v3", "dots1", "ernie4_5_moe", "glm4_moe", "longcat_flash"]

_built: dict[str, PreTrainedModel] = {}

TEXT = topics["execmodel"] + topics["exceptions"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def first(usual: list, every: Any, mark: Any = pytest.mark.sweep) -> list:
    """Parameters of which the default run takes the `usual` ones. The rest get `mark`."""
    assert all(case in every for case in usual)
    return [case if case in usual else pytest.param(case, marks=mark) for case in every]


def few(count: int, every: Any, mark: Any = pytest.mark.slow) -> list:
    return first([*every][:count], every, mark)


def config_fields(model_type: Any) -> list[str]:
    cls = CONFIG_MAPPING[model_type] if isinstance(model_type, str) else model_type
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return [name for name in inspect.signature(cls).parameters if name != "kwargs"]  # transformers 4


def _settings(model_type: str, default: Any = None) -> dict[str, Any]:
    """`default` is a part of another config."""
    is_part, default = default is not None, default or CONFIG_MAPPING[model_type]()
    fields = config_fields(type(default))
    settings: dict[str, Any] = {name: _SMALL[name] for name in fields if name in _SMALL}
    if is_part or HEADS.get(model_type, AutoModelForCausalLM) is not AutoModelForCausalLM:
        settings |= {name: _OF_OTHERS[name] for name in fields if name in _OF_OTHERS}
        settings = {name: x for name, x in settings.items() if not isinstance(vars(default).get(name), list | tuple)}
    for name in fields:
        value = vars(default).get(name)
        if isinstance(value, PretrainedConfig) and (is_part or HEADS.get(model_type) is not AutoModelForCausalLM):
            kind = {"model_type": value.model_type} if value.model_type else {}
            settings[name] = kind | _settings(value.model_type, value)
        elif name == "rope_parameters" and (sections := _SECTIONS.get(model_type)):
            settings[name] = _ROPE | {"mrope_section": list(sections)}
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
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


def tiny(model_type: str, **options: Any) -> PreTrainedModel:
    """An eval-mode model whose biases and norm weights are all non-trivial."""
    if (key := repr((model_type, options))) not in _built:
        if len(_built) > 64:
            _built.clear()
        _built[key] = _build(model_type, **options)
    return copy.deepcopy(_built[key])


def _build(model_type: str, *, backend: str = "eager", head: Any = None, **overrides: Any) -> PreTrainedModel:
    head = head or HEADS.get(model_type, AutoModelForCausalLM)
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
    config = getattr(model, "config", None)
    return modules, tensors, config and config.to_dict(), config and config._attn_implementation


def sentencepiece_tokenizer(folder: Path) -> Any:
    """LLaMA's kind: it puts a BOS first. `folder` gets its `tokenizer.model`, and no `tokenizer.json`."""
    save_sentencepiece(TEXT.splitlines(), 400, folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return AutoTokenizer.from_pretrained(folder)


def with_bos(tokenizer: Any) -> Any:
    """Make a byte-level tokenizer add its BOS, as Llama 3's does."""
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer
