"""The model as it was before training, which the student should keep agreeing with."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, set_seed

from ...data.corpus import Batch
from ...data.encoding import Encoder
from ...errors import InputError
from ...ghost import disabled, transformers_models_in
from ...models.evaluation import evaluating, logits_for
from ...output.files import write_json

_SAMPLES_A_BATCH = 128


class Teacher:
    """Under LoRA it is the student's own weights with the adapter off, so nothing is held twice."""

    def __init__(self, student: Any, *, shares_weights: bool, has_ghost: bool) -> None:
        self.model = student if shares_weights else copy.deepcopy(student).requires_grad_(False)
        self.shares_weights, self.has_ghost = shares_weights, has_ghost

    @contextmanager
    def teaching(self) -> Iterator[Any]:
        with ExitStack() as stack:
            if self.shares_weights:
                stack.enter_context(self.model.disable_adapter())
            if not self.has_ghost:
                stack.enter_context(disabled(self.model))
            stack.enter_context(evaluating(self.model))
            stack.enter_context(torch.no_grad())
            yield self.model

    def divergence(self, student: Any, batch: Batch) -> Tensor:
        """The mean over tokens of KL(teacher || student)."""
        with self.teaching() as teacher:
            expected = logits_for(teacher, batch).float().log_softmax(-1)
        actual = logits_for(student, batch).float().log_softmax(-1)
        by_token = F.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)
        mask = batch.get("attention_mask")
        return by_token.mean() if mask is None else by_token[mask.bool()].mean()

    def write_samples(self, path: Path, tokenizer: Any, *, tokens: int, length: int, seed: int) -> None:
        """Plain sampling from the start of a document, which draws on all the kinds of text that it knows."""
        encoder = Encoder(tokenizer)
        if not (start := encoder.start or encoder.end):
            raise InputError("the tokenizer has no BOS or EOS for a sample to start from. Give DATA.")
        settings = GenerationConfig(
            do_sample=True, top_k=0, top_p=1.0, temperature=1.0, repetition_penalty=1.0, pad_token_id=start[0]
        )
        settings.min_new_tokens = settings.max_new_tokens = length - len(start)
        texts: list[str] = []
        count = -(-tokens // settings.max_new_tokens)
        with (
            self.teaching() as teacher,
            _generating_with(teacher, settings),
            tqdm(desc="sample", total=count, unit="text", leave=False, disable=None) as bar,
        ):
            set_seed(seed)
            while len(texts) < count:
                prompts = torch.tensor([start] * min(_SAMPLES_A_BATCH, count - len(texts)), device=teacher.device)
                ids = teacher.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts))
                texts += tokenizer.batch_decode(ids[:, len(start) :])
                bar.update(len(ids))
        # As exchanges, each starts a sequence of its own. Joined, half of all tokens would follow an end of text.
        write_json(path, [{"prompt": "", "completion": text} for text in texts])


@contextmanager
def _generating_with(model: Any, settings: GenerationConfig) -> Iterator[None]:
    """In place of the model's own settings, which would fill in all that these leave unsaid."""
    inner = transformers_models_in(model)[0]
    own = inner.generation_config
    settings.eos_token_id, settings.suppress_tokens = own.eos_token_id, own.suppress_tokens
    inner.generation_config = settings
    try:
        yield
    finally:
        inner.generation_config = own
