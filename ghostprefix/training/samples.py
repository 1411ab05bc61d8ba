"""Sample text from the model itself, for commands that were given no data."""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, set_seed

from ..data.encoding import Encoder
from ..errors import InputError
from ..ghost import transformers_models_in
from ..internals import overriding
from ..output.files import write_json
from ..output.progress import progress

SAMPLES_FILE = "samples.json"
_SAMPLES_A_BATCH = 128
_SAMPLES_A_BOUNDARY = 3


def write_samples(model: Any, path: Path, tokenizer: Any, *, tokens: int, length: int, seed: int) -> None:
    """Sample text from the start of a document, which draws on all that the model knows, and write it as JSON."""
    encoder = Encoder(tokenizer)
    start = encoder.start or encoder.end
    if not start:
        raise InputError("the tokenizer has no BOS or EOS for a sample to start from. Give it data.")
    # These replace the model's own settings, which would fill in all that they leave unsaid.
    inner, new = transformers_models_in(model)[0], length - len(start)
    kept = {name: getattr(inner.generation_config, name) for name in ("eos_token_id", "suppress_tokens")}
    settings = GenerationConfig(do_sample=False, pad_token_id=start[0], min_new_tokens=new, max_new_tokens=new, **kept)
    samples: list[list[int]] = []
    count = math.ceil(tokens / new)
    with overriding(inner, generation_config=settings), progress("sampling", count * new, "tokens") as advance:
        draw = LogitsProcessorList([lambda ids, scores: _drawn(scores, advance)])
        set_seed(seed)
        while len(samples) < count:
            prompts = torch.tensor([start] * min(_SAMPLES_A_BATCH, count - len(samples)), device=model.device)
            ids = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                logits_processor=draw,
            )
            samples += ids[:, len(start) :].tolist()
    texts = tokenizer.batch_decode(_with_boundaries(samples, encoder.end + encoder.start, seed))
    # As exchanges, each starts a sequence of its own. Joined, half of all tokens would follow an end of text.
    write_json(path, [{"prompt": "", "completion": text} for text in texts])


def _drawn(scores: torch.Tensor, advance: Callable[[int], Any]) -> torch.Tensor:
    """Sample with one random number a row. torch draws one for each token of the vocabulary, which is slow."""
    advance(len(scores))
    totals = scores.softmax(-1).cumsum(-1)
    chosen = torch.searchsorted(totals, (1 - torch.rand_like(totals[:, -1:])) * totals[:, -1:])
    return torch.zeros_like(scores).scatter_(1, chosen, 1.0)


def _with_boundaries(samples: list[list[int]], boundary: list[int], seed: int) -> list[list[int]]:
    """Make some samples the end of one text and the start of the next, as in a chat or a packed batch."""
    joined, chance = list(samples), random.Random(seed)
    for index in range(0, len(samples), _SAMPLES_A_BOUNDARY) if boundary else ():
        first, second = samples[index], samples[(index + _SAMPLES_A_BOUNDARY) % len(samples)]
        cut = chance.randint(len(first) // 10, len(first) * 9 // 10)
        joined[index] = (first[cut:] + boundary + second)[: len(first)]
    return joined
