"""Change a saved config so that no loader takes it for a stock model's, and change it back."""

from typing import Any

from .record import FORMAT, KEY, Record

MODEL_TYPE = "ghostprefix"  # transformers and MLX go by the type
CLASS_SUFFIX = "_needs_ghostprefix"  # llama.cpp, Ollama and vLLM go by the class
ADAPTER_SUFFIX = "_NEEDS_GHOSTPREFIX"
STUB = "needs_ghostprefix"  # a module in the folder, for `trust_remote_code=True`
_WEIGHTS = "transformers_weights"  # a model's own class ignores the type, but fails if this names no file
_TEXT = "text_config"
_AUTO_MAP = {"AutoConfig": f"{STUB}.GhostConfig"}


def marked(config: dict[str, Any], record: Record) -> dict[str, Any]:
    if not record.needs_hooks:
        return config | {KEY: record.to_dict()}
    # Not as "model_type": a model's own class adopts any nested dictionary that has its type.
    stock = {"stock_type": config["model_type"], "stock_auto_map": config.get("auto_map")}
    classes = [name + CLASS_SUFFIX for name in config.get("architectures") or ()]
    if isinstance(text := config.get(_TEXT), dict) and "model_type" in text:  # a text-only class would adopt it
        config = config | {_TEXT: marked(text, record)}
    marks = {"model_type": MODEL_TYPE, "architectures": classes, "auto_map": _AUTO_MAP}
    return config | marks | {_WEIGHTS: f"{STUB}.safetensors", KEY: record.to_dict() | stock | {"format": FORMAT}}


def unmark(config: dict[str, Any]) -> None:
    """Undo `marked`, but keep the record. It works in place, so that it serves `vars(config)` too."""
    if classes := config.get("architectures"):
        config["architectures"] = [name.removesuffix(CLASS_SUFFIX) for name in classes]
    if (text := config.get(_TEXT)) is not None:
        unmark(text if isinstance(text, dict) else vars(text))
    fields = config.get(KEY)
    if not isinstance(fields, dict) or "stock_type" not in fields:
        return
    config[KEY] = Record.from_dict(fields).to_dict()
    if config.get("model_type") == MODEL_TYPE:
        config["model_type"] = fields["stock_type"]
    config["architectures"] = config.get("architectures") or None
    config.pop("auto_map", None)
    config.pop(_WEIGHTS, None)
    if fields.get("stock_auto_map"):
        config["auto_map"] = fields["stock_auto_map"]


def marked_adapter(config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    suffix = ADAPTER_SUFFIX if Record.from_dict(fields).needs_hooks else ""
    return config | {KEY: fields, "peft_type": config["peft_type"] + suffix}


def unmarked_adapter(config: dict[str, Any]) -> dict[str, Any]:
    """Undo `marked_adapter`, and drop the record, for which PEFT has no field."""
    stock = {key: value for key, value in config.items() if key != KEY}
    if isinstance(stock.get("peft_type"), str):
        stock["peft_type"] = stock["peft_type"].removesuffix(ADAPTER_SUFFIX)
    return stock
