"""Small random models that `ghostprefix verify` checks offline."""

from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ...randomness import keeping_random_state
from .report import CONTROL, Check, Report

_SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_SETTINGS = {
    "llama": {"intermediate_size": 96, "num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
}


def _small_model(model_type: str) -> PreTrainedModel:
    config = AutoConfig.for_model(model_type, **_SIZES, **_TOKENS, **_SETTINGS[model_type])
    with keeping_random_state(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # fresh biases are zero, which would hide a leak
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def small_models() -> Iterator[PreTrainedModel]:
    return map(_small_model, _SETTINGS)


def worst_of(reports: list[Report]) -> Report:
    """Return one report that has the worst result of each check."""
    rows = zip(*(report.checks for report in reports), strict=True)
    worst = tuple(max(row, key=_badness) for row in rows)
    return Report(f"built-in {', '.join(_SETTINGS)}", reports[0].n, worst, reports[0].learn_n)


def _badness(check: Check) -> tuple[bool, float]:
    return not check.passed, -check.error if check.name == CONTROL else check.error
