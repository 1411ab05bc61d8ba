"""Put a saved adapter on its base model. PEFT's own loader imports what the folder names, and checks no weights."""

import warnings
from collections.abc import Collection
from typing import Any

from ..errors import InputError
from ..ghost import KEY


def with_adapter(model: Any, name: str, *, missing: Collection[str], tokens: int, **options: Any) -> Any:
    """`missing` are the weights that the base lacked, and `tokens` is the size of the adapter's tokenizer."""
    from peft import PeftModel, load_peft_weights

    hub = {key: value for key, value in options.items() if key not in ADAPTER_OPTIONS}
    weights = load_peft_weights(name, device="cpu", **hub)
    shapes = {key.removeprefix("base_model.model.").replace(".base_layer", ""): w.shape for key, w in weights.items()}
    if lacking := sorted(set(missing) - shapes.keys()):
        raise InputError(f"the base model of {name} lacks {len(lacking)} of its weights, such as {lacking[0]}.")
    table = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is table)
    rows = shapes.get(f"{path}.weight", [max(tokens, len(table.weight))])[0]
    if rows != len(table.weight):
        model.resize_token_embeddings(rows, mean_resizing=f"{path}.weight" not in shapes)
    with warnings.catch_warnings():  # PEFT warns of our record, for those who load it without us
        warnings.filterwarnings("ignore", message=rf"Unexpected keyword arguments \['{KEY}'\]")
        warnings.filterwarnings("error", message="Found missing adapter keys")
        return PeftModel.from_pretrained(model, name, **options)


# What `AutoPeftModel.from_pretrained` keeps from the base model.
ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "config", "autocast_adapter_dtype")
