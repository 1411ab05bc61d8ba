"""Read an adapter's record, and put it on its base. PEFT's own loader imports what the folder names."""

import json
import warnings
from collections.abc import Collection
from typing import Any

from huggingface_hub import metadata_load
from torch import nn

from ..compat import find_file
from ..errors import InputError
from ..ghost import KEY, fields_in_tags

CONFIG_FILE = "adapter_config.json"
HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
# What `AutoPeftModel.from_pretrained` keeps from the base model.
ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "config", "autocast_adapter_dtype")


def saved_record(name: str, **hub: Any) -> dict[str, Any] | None:
    """The fields of an adapter's record, if it has one."""
    try:
        config = find_file(name, CONFIG_FILE, **hub)
    except OSError:  # whoever loads the adapter says why
        return None
    if config and (fields := json.loads(config.read_text(encoding="utf-8")).get(KEY)) is not None:
        return fields
    card = config and find_file(name, "README.md", **hub)
    if not card or KEY.encode() not in card.read_bytes():
        return None
    return fields_in_tags((metadata_load(card) or {}).get("tags") or [])


def weight_names(name: str, **hub: Any) -> list[str]:
    from peft import load_peft_weights

    return list(load_peft_weights(name, device="cpu", **hub))


def with_adapter(model: Any, name: str, *, missing: Collection[str], tokens: int, **options: Any) -> Any:
    """`missing` are the weights that the base lacked, and `tokens` is the size of the adapter's tokenizer."""
    from peft import PeftModel, load_peft_weights

    weights = load_peft_weights(name, device="cpu", **{key: options[key] for key in HUB_OPTIONS if key in options})
    shapes = {key.removeprefix("base_model.model.").replace(".base_layer", ""): w.shape for key, w in weights.items()}
    if lacking := sorted(set(missing) - shapes.keys()):
        raise InputError(f"the base model of {name} lacks {len(lacking)} of its weights, such as {lacking[0]}.")
    if isinstance(table := model.get_input_embeddings(), nn.Embedding):  # and not an image model's patches
        path = next(path for path, module in model.named_modules() if module is table)
        rows = shapes.get(f"{path}.weight", [max(tokens, len(table.weight))])[0]
        if rows != len(table.weight):
            model.resize_token_embeddings(rows, mean_resizing=f"{path}.weight" not in shapes)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Found missing adapter keys")
        return PeftModel.from_pretrained(model, name, **options)
