"""The model types that tests/ghost/test_architectures.py proves exact, and the versions that it has run on."""

import warnings

import transformers

from ...internals import version_of

TRANSFORMERS = ((4, 57), (5, 27))

_EXACT_SINCE_4_57 = """
arcee aria_text bamba biogpt bitnet cohere cohere2 dbrx deepseek_v2 deepseek_v3 diffllama dots1 ernie4_5
ernie4_5_moe exaone4 falcon_h1 flex_olmo gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_neox
gpt_neox_japanese gptj granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe jetmoe
lfm2 llama longcat_flash minimax ministral mistral mixtral modernbert-decoder nemotron olmo olmo2 olmo3
olmoe opt persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2
vaultgemma
"""
# New, or rewritten since 4.57. Some of the older versions of these are not exact.
_EXACT_SINCE_5_27 = """
afmoe apertus apertus1p5_text axk1 bailing_hybrid beam codegen cohere2_moe cohere_compass_text cwm dory ergo
exaone exaone_moe falcon gemma3n_text gemma4_text gemma4_unified_text glm4_moe_lite gpt_bigcode
granitemoehybrid hrm_text hy_v3 hyperclovax internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 laguna
lara_mini lfm2_moe lfm3 mellum minicpm3 minicpm5_moe minimax_m2 ministral3 nanochat nemotron_h olmo_hybrid
param2moe phimoe qwen3_5_moe_text qwen3_5_text recurrent_gemma sarvam_mla sarvam_moe solar_open xglm youtu
zamba zamba2
"""
# Vision-language models, encoders and image classifiers.
_OTHERS_SINCE_5_27 = """
albert aria aya_vision beit bert bert-generation camembert clip cohere2_vision cohere_compass cosmos3_omni
data2vec-text data2vec-vision deepseek_vl deepseek_vl_hybrid deit dinov2 dinov2_with_registers distilbert electra
ernie esm esmc eurobert exaone4_5 fuyu gemma3 gemma4 gemma4_unified git glm46v glm4v glm4v_moe glm_ocr glmga
got_ocr2 gpt-sw3 granite_docling gte hyperclovax_vision_v2 idefics2 idefics3 ijepa internvl jina_embeddings_v3
kimi_k25 kosmos-2.5 layoutlm lfm2_vl lfm3_vl lighton_ocr llava llava_next llava_next_video llava_onevision
llava_onevision1_5 megatron-bert metaclip_2 minicpm_ocr minicpmv4_6 minicpmv4_7 mistral3 mistral4 modernbert moshi
muse_glimmer nomic_bert ovis2 ovis2_5 paddleocr_vl paligemma pp_chart2table qianfan_ocr qwen2_5_vl qwen2_vl qwen3_5
qwen3_5_moe qwen3_vl qwen3_vl_moe rembert roberta roberta-prelayernorm roc_bert shieldgemma2 siglip smolvlm step3p7
tapas ultrabert video_llama_3 video_llava vipllava vit vit_msn xlm-roberta xlm-roberta-xl xmod
"""

# Where the structure does not give the reason away.
KNOWN_INEXACT = {
    **dict.fromkeys(("big_bird", "longformer", "nystromformer"), "its attention is sparse or approximate"),
    **dict.fromkeys(("convbert", "ibert", "squeezebert"), "its attention convolves or quantizes its tokens"),
    **dict.fromkeys(("pvt", "pvt_v2", "segformer"), "its attention pools its keys over the image"),
    **dict.fromkeys(("flaubert", "imagegpt", "xlm"), "its attention is not laid out in a way that the hooks can find"),
    **dict.fromkeys(("neomme", "roformer"), "its attention has inputs by position that leave no room for the ghost"),
    **dict.fromkeys(
        ("deberta", "deberta-v2", "funnel", "xlnet"), "it adds a relative position bias to every score, the ghost's too"
    ),
}
# These index the cache by more than the layer, so a mask that they were not given cannot be sized.
WHOLE_N_ONLY = {"dory", "hrm_text", "zamba", "zamba2"}
ONE_N_FOR_ALL_HEADS = {"xglm"}


def tested_types() -> set[str]:
    newer = _EXACT_SINCE_5_27 + _OTHERS_SINCE_5_27 if version_of(transformers) >= (5, 27) else ""
    return set((_EXACT_SINCE_4_57 + newer).split())


def warn_of_untested_versions() -> None:
    if version_of(transformers) not in TRANSFORMERS:
        tested = " and ".join(f"{major}.{minor}" for major, minor in TRANSFORMERS)
        warnings.warn(
            f"ghostprefix is tested on transformers {tested}, and is untested on {transformers.__version__}. Check "
            "your model with `ghostprefix verify`. If that passes, `allow_untested=True` silences this.",
            stacklevel=1,
        )
