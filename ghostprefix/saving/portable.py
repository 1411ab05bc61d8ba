"""Save the settings that transformers would lose or refuse, in a form that both versions 4 and 5 read."""

import inspect
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..errors import UnsupportedModelError
from ..options import Json
from ..output.files import read_json, scratch, write_json

_OLD_ROTARY_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


def add_old_rotary_settings(config: Json) -> None:
    """Add transformers 4's rotary settings beside `rope_parameters`, in place, so that both versions read the same."""
    text = config.get("text_config")
    if isinstance(text, dict):
        add_old_rotary_settings(text)
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            config[_OLD_ROTARY_NAMES.get(config.get("model_type", ""), {}).get(name, name)] = rope.pop(name)
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope


def keep_tokenizer_settings(tokenizer: Any) -> Any:
    """Make a tokenizer save all the switches that it was built with. Llama's would lose `legacy`."""
    for name in inspect.signature(type(tokenizer).__init__).parameters:
        value = vars(tokenizer).get(name)
        if isinstance(value, bool):
            tokenizer.init_kwargs.setdefault(name, value)
    return tokenizer


def require_saveable(tokenizer: Any) -> None:
    """Raise if a saved copy of the tokenizer gives other ids, which it is better to learn before the work is done."""
    texts = [f"{special}One  two,\n{special} 3 naïve{special}" for special in ("", *tokenizer.all_special_tokens[:4])]
    with scratch() as folder:
        tokenizer.save_pretrained(folder)
        saved = type(tokenizer).from_pretrained(folder)
    if saved(texts)["input_ids"] != tokenizer(texts)["input_ids"]:
        raise UnsupportedModelError(
            f"transformers cannot save this {type(tokenizer).__name__}: the saved copy splits text differently."
        )


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = read_json(path)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(path, config)


class AsPublished(GenerationConfig):
    """Generation settings that can be saved as they were loaded.

    transformers loads settings that it refuses to save, such as a `temperature` without `do_sample`. Engines and
    callers who turn sampling on use them, so they are kept as they are.
    """

    def validate(self, strict: bool = False, *args: Any, **kwargs: Any) -> None:
        super().validate(False, *args, **kwargs)


def keep_saveable(model: Any) -> None:
    # On the model that holds it. Set on a PEFT model, it would hide all that is later set on the base.
    for holder in (
        module for module in model.modules() if type(vars(module).get("generation_config")) is GenerationConfig
    ):
        saveable: Any = AsPublished()
        vars(saveable).update(vars(holder.generation_config))  # with the private fields that `to_dict` drops
        holder.generation_config = saveable


def end_tokens(settings: Any) -> list[int]:
    ends = settings.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def add_end_tokens(model: Any, tokens: list[int | None]) -> None:
    settings = getattr(model, "generation_config", None)
    if settings is not None and (new := [token for token in tokens if token not in (None, *end_tokens(settings))]):
        settings.eos_token_id = [*new, *end_tokens(settings)]
