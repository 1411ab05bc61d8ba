"""A model's generation settings, which must survive being saved again."""

from typing import Any

from transformers import GenerationConfig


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
