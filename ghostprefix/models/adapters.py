"""Put an adapter on its base. PEFT's own loader would import what the folder names."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ..errors import InputError
from ..wrapping.patches.adapters import HUB_OPTIONS

# What `AutoPeftModel.from_pretrained` keeps from the base model.
ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "config", "autocast_adapter_dtype")


def weight_names(name: str, **hub: Any) -> list[str]:
    from peft import load_peft_weights

    return list(load_peft_weights(name, device="cpu", **hub))


def with_adapter(model: Any, name: str, *, missing: Collection[str], tokens: int, **options: Any) -> Any:
    """Load an adapter onto its base model.

    `missing` are the weights that the base lacked, and `tokens` is the size of the adapter's tokenizer.
    """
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
    return PeftModel.from_pretrained(model, name, **options)
