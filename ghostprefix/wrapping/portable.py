"""Settings that transformers 5 writes in a form which version 4 ignores in silence, or fails on."""

import json
from pathlib import Path
from typing import Any

from ..output.files import write_json

_OLD_ROTARY_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


def add_old_rotary_settings(config: dict[str, Any]) -> None:
    """Add transformers 4's rotary settings beside `rope_parameters`, in place, so that both versions read the same."""
    if isinstance(text := config.get("text_config"), dict):
        add_old_rotary_settings(text)
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            config[_OLD_ROTARY_NAMES.get(config.get("model_type", ""), {}).get(name, name)] = rope.pop(name)
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    config = json.loads((path := folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(path, config)
