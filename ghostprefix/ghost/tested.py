"""The model types that tests/ghost/test_architectures.py proves exact, and the versions that it has run on."""

import warnings
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..compat import version_of
from .hooks import Args, Hooks, Kwargs

TRANSFORMERS = ((4, 57), (5, 27))
TORCH = ((2, 13),)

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


def warn_of_untested_versions() -> None:
    if version_of(transformers) not in TRANSFORMERS:
        tested = " and ".join(f"{major}.{minor}" for major, minor in TRANSFORMERS)
        warnings.warn(
            f"ghostprefix is tested on transformers {tested}, and is untested on {transformers.__version__}. Check "
            "your model with `ghostprefix verify`. If that passes, `allow_untested=True` silences this.",
            stacklevel=1,
        )
    if version_of(torch) not in TORCH and not compiler_notices_hooks():
        warnings.warn(
            f"With torch {torch.__version__}, `torch.compile` may reuse a stock model's graph for a wrapped one. Call "
            "`torch.compiler.reset()` after `wrap`, and compile no stock model beside it.",
            stacklevel=1,
        )


class _Doubling(Hooks):
    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        return 2 * output


class _Parent(nn.Module):
    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.child = child

    def forward(self, x: Tensor) -> Tensor:
        return self.child(x) + 0


@cache
def compiler_notices_hooks() -> bool:
    """Our way of telling it rests on a private detail, so try it, on a model of three modules."""
    model, x = _Parent(_Parent(nn.Identity())), torch.ones(1, device="cpu")
    try:
        compiled = torch.compile(model, backend="eager")
        compiled(x)
        _Doubling(1).attach(model.child)
        return bool(compiled(x) == 2)
    except RuntimeError:  # this Python has no compiler, and so no stale graphs
        return True
