"""An int8 graph with the face of a transformers model, so that `generate` runs it with all its settings."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .engine import CHUNK, Engine, Feed, feed_for


def rotary_switch(config: Any) -> int | None:
    """Return the length past which LongRoPE changes every position's rotation, so that a cache goes stale, or None."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


class EngineModel(PreTrainedModel, GenerationMixin):
    """Runs an int8 graph for `generate`, on one row.

    It is given the whole text at each step, and keeps the cache itself.
    """

    def __init__(self, config: Any, engine: Engine, generation_config: Any) -> None:
        super().__init__(PretrainedConfig(vocab_size=config.vocab_size))
        self.engine, self.generation_config, self.switch = engine, generation_config, rotary_switch(config)
        self.generation_config.use_cache, self.generation_config.cache_implementation = False, None
        self.anchor = nn.Parameter(torch.empty(0))  # which gives it a device and a dtype
        self.seen, self.past = torch.empty(1, 0, dtype=torch.long), Feed()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> CausalLMOutput:
        done, length = self.seen.shape[1], input_ids.shape[1]
        is_long = self.switch is not None and length > self.switch
        if done >= length or not input_ids[:, :done].equal(self.seen) or (is_long and done <= (self.switch or 0)):
            done, self.past = 0, {}
        for chunk in input_ids[:, done:].split(CHUNK, 1):
            done += chunk.shape[1]
            if is_long and done < length:
                self._step_as_part_of(chunk, length)
            else:
                logits, self.past = self.engine.step(chunk, past=self.past)
        self.seen = input_ids
        return CausalLMOutput(logits=logits[:, -1:])

    def _step_as_part_of(self, chunk: Tensor, length: int) -> None:
        """Run a chunk with the rotations of a text that is `length` long.

        The graph chooses its rotations by the largest position, so a spare token stands in for the text's end.
        """
        feed = feed_for(torch.cat([chunk, chunk[:, :1]], 1), self.engine.shapes, past=self.past)
        feed["position_ids"][:, -1] = length - 1
        present = self.engine.session.run(None, feed)[1:]
        self.past = {name: states[:, :, :-1].copy() for name, states in zip(self.engine.presents, present, strict=True)}
