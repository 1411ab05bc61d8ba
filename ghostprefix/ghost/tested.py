"""The model types that tests/ghost/test_architectures.py proves exact."""

import transformers

from ..compat import version_of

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


def tested_types() -> set[str]:
    names = _EXACT_SINCE_4_57 + _EXACT_SINCE_5_27 if version_of(transformers) >= (5, 27) else _EXACT_SINCE_4_57
    return set(names.split())
