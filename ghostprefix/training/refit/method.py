"""The refit: edit a pretrained model's weights so that the ghost does the work of its attention sink.

Let the sink token have key kₛ and value vₛ. Softmax ignores a shift of all scores, so

    softmax(q [kₛ, K]ᵀ) [vₛ, V]  =  softmax₁(q (K - kₛ)ᵀ) (V - vₛ) + vₛ

The teacher is the stock model. Unless all sequences start alike, it reads one more token in front to spend as its
sink. The student has the ghost. In one layer after another, on the student's own hidden states, so that each layer
also mends those before it:

1. A later sink, such as an end of text, that has lost its massive activations gets an ordinary key.
2. Find offsets δₖ ≈ -kₛ and δᵥ ≈ -vₛ that minimize the variance of the error in attention's output (offsets.py).
   They are only near the sink's, because rotary positions turn part of a key, and a layer may have several sinks or
   none. L-BFGS refines the best of three starts: zero, the sink's own, and a regression. That uses the
   channels which no position turns, where δₖ makes the ghost's log-odds -(logsumexp(q Kᵀ) + q·δₖ). It serves where
   scores run to tens of thousands, as in Pythia, and the softmax has no gradient.
3. Add the offsets, and the constant that attention's output then lacks. Without a bias, a constant c becomes
   W += c uᵀ, where u is fitted so that u·x ≈ 1 for every input x. Attention's own constant comes from the MLP before
   it, whose least useful neuron is made constant (neurons.py).
4. Correct the output maps of attention and of the MLP by ridge regression on their errors E (regression.py):
   W += Eᵀ X (Xᵀ X + λ I)⁻¹. A token whose activations are outsized is asked for no MLP output, which silences the
   few neurons that make sinks.
5. Balance a gated MLP's neurons: scale down those with high peaks, and their output weights up. That changes no
   output, and has nothing to do with the ghost.

Under LoRA each change is cut to the adapter's rank and stored there (adapters.py), and step 5 is left out.
"""

import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.corpus import Corpus, collate
from ...errors import UnsupportedModelError
from ...ghost import Layer, context_of, find_backbones, layers_of
from ...models.evaluation import evaluating
from ...models.structure import weight_of
from ...output.progress import progress
from ...saved.wrapping import disabled
from ..penalty import ALLOWANCE
from . import adapters, neurons
from .block import Block, Extras, embedded, extras_for
from .offsets import Offsets, Roles, by_reader, causal_scores, find_offsets
from .regression import Editor, Sample

TOKENS = 16_384
_OFFSET_TOKENS = 1024  # or an eighth of all, if that is less
_OUTSIZED_IMPORTANCE = 0.3


def obstacle(model: Any) -> str | None:
    """Return why the model cannot be refitted, or None if it can."""
    layers = layers_of(model)
    ids = torch.arange(4, device=model.get_input_embeddings().weight.device)[None]
    try:
        with evaluating(model), torch.no_grad():
            adapters.rank_in(layers)
            states = embedded(model, layers[0], ids)
            for layer, extras in zip(layers, extras_for(model, layers, ids), strict=True):
                Block(layer, states, extras)
    except UnsupportedModelError as error:
        return str(error)
    return None


def refit(
    model: Any,
    corpus: Corpus,
    *,
    special_ids: list[int],
    teacher_has_ghost: bool,
    tokens: int = TOKENS,
    before_writing: Callable[[nn.Module], None] = lambda layer: None,
) -> None:
    """Refit the weights in place, or under LoRA only the adapter, which must be new."""
    layers = layers_of(model)
    device = model.get_input_embeddings().weight.device
    ids, is_real = (tensor.to(device) for tensor in _calibration(model, corpus, tokens, special_ids))
    # A first token that is always the same, as a chat's opening is, counts as a BOS. To put another in front of it
    # would teach a model that nobody runs.
    has_bos = bool(corpus.start) or (len(ids) > 2 and bool((ids[:, 1] == ids[0, 1]).all()))
    teacher_ids = ids[:, 1:] if has_bos else ids
    with evaluating(model), torch.no_grad():
        torch.manual_seed(0)
        state = _Refit(
            taught=embedded(model, layers[0], ids),
            states=embedded(model, layers[0], ids[:, 1:]),
            is_real=is_real,
            is_special=torch.isin(ids[:, 1:], ids.new_tensor(special_ids)),
            rank=adapters.rank_in(layers),
            teacher_has_ghost=teacher_has_ghost,
            has_bos=has_bos,
            before_writing=before_writing,
        )
        if has_bos:
            state.taught = _first_twice(state.states)
        steps = zip(layers, extras_for(model, layers, teacher_ids), extras_for(model, layers, ids[:, 1:]), strict=True)
        with progress("refitting", len(layers), "layers") as advance:
            for step in steps:
                state.advance(*step)
                advance()
        state.write_previous()


def _calibration(model: Any, corpus: Corpus, tokens: int, special_ids: list[int]) -> tuple[Tensor, Tensor]:
    """Return sequences from all over the corpus, each behind the token that precedes it, and their padding mask."""
    rows = random.Random(0).sample(range(len(corpus)), min(len(corpus), tokens * len(corpus) // corpus.tokens + 1))
    # Padding costs as much time as text, so the longest quarter is cut.
    width = sorted(len(corpus[row]["input_ids"]) for row in rows)[3 * len(rows) // 4]
    del rows[math.ceil(tokens / width) :]
    batch = {name: tensor[:, :width] for name, tensor in collate([corpus[row] for row in rows]).items()}
    preceding = torch.stack([_last_ordinary(corpus[row - 1]["input_ids"], special_ids) for row in rows])
    ids = torch.cat([preceding, batch["input_ids"]], 1)[:, : context_of(find_backbones(model)[0].module.config)]
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    return ids, is_real[:, : ids.shape[1] - 1]


def _last_ordinary(ids: Tensor, special_ids: list[int]) -> Tensor:
    """An end of text is another kind of sink than a first token is, and the ghost cannot be both."""
    return torch.cat([ids[-1:], ids[~torch.isin(ids, ids.new_tensor(special_ids))]])[-1:]


def _first_twice(states: Tensor) -> Tensor:
    return torch.cat([states[:, :1], states], 1)


@dataclass
class _Refit:
    """The two residual streams. A teacher that starts with a BOS has its sink already, whose row then stands twice."""

    taught: Tensor  # the teacher's residual stream, [B, 1 + T, D]
    states: Tensor  # the student's, [B, T, D]
    is_real: Tensor
    is_special: Tensor
    rank: int | None
    teacher_has_ghost: bool
    has_bos: bool
    before_writing: Callable[[nn.Module], None]

    def __post_init__(self) -> None:
        self.is_ordinary = self.is_real  # the tokens on which the two should agree
        share = min(_OFFSET_TOKENS / int(self.is_real.sum()), 1 / 8)
        self.few = slice(max(1, round(share * len(self.states))))  # sequences
        self.previous: tuple[Layer, Block, Editor] | None = None

    def advance(self, layer: Layer, teacher_extras: Extras, extras: Extras) -> None:
        block = Block(layer, self.states, extras)
        readers, writer = block.attention_readers, block.attention_writer
        with nullcontext() if self.teacher_has_ghost else disabled(block.module):
            read = self.taught[:, 1:] if self.has_bos else self.taught
            _, taught = block.watch(read, teacher_extras, [], [*readers, writer, block.module])
        if self.has_bos:
            taught = {module: _first_twice(states) for module, states in taught.items()}
        is_sink = self._outsized(self.taught)[:, 0]
        is_outsized = self._outsized(taught[block.module])[:, 1:]
        # What follows an end of text has two sinks, and says less about the first.
        follows_boundary = nn.functional.pad((is_outsized & self.is_special)[:, 1:].cumsum(1), (1, 0)) > 0
        self.is_ordinary = self.is_ordinary & ~is_outsized & ~follows_boundary
        self._retire_later_sinks(block, extras, taught, roles := Roles.of(block, self.states, extras))
        few = self.few
        offsets, constant = find_offsets(
            block,
            self.states[few],
            extras,
            roles,
            wanted=taught[writer][few, 1:],
            counted=self.is_ordinary[few],
            sinks={reader: taught[reader][is_sink, 0].mean(0) for reader in readers},
            scales={reader: taught[reader][few, 1:].std() for reader in readers},
            shares=partial(self._share_of_the_sinks, block, teacher_extras),
        )
        self._refit_attention(block, extras, offsets, constant, wanted=(self.taught + taught[writer])[:, 1:])
        self.write_previous()
        self.taught = taught[block.module]
        self.previous = layer, block, self._refit_mlp(block, extras)

    def _retire_later_sinks(self, block: Block, extras: Extras, taught: dict[nn.Module, Tensor], roles: Roles) -> None:
        """Step 1. Such a token would go on drawing a sink's attention, to a value that now means nothing.

        To give it the sink's own key would leak into similar tokens, and cost more the longer the context.
        """
        has_lost = self.taught[:, 1:].abs().amax(-1) > ALLOWANCE * self.states.abs().amax(-1)
        if (was_sink := self._outsized(self.taught)[:, 1:] & has_lost).any():
            inputs = block.input_of(block.attention_readers[0], self.states, extras)
            sample = Sample(inputs, (self.is_ordinary | was_sink).float())
            is_query, is_key = (by_reader(block, mask) for mask in (roles.is_query, roles.is_key))
            for reader in (reader for reader in block.attention_readers if not is_query[reader].all()):
                output = (editor := Editor(reader, sample, self.rank)).output()
                wanted = torch.where(is_key[reader], sample.mean(output), taught[reader][:, 1:])
                editor.single_out(was_sink, (wanted - output) * ~is_query[reader])

    def _share_of_the_sinks(self, block: Block, extras: Extras) -> Tensor:
        """[B, H, T]: the teacher's attention on its first token, on any other outsized one, and on its own ghost."""
        skipped = int(self.has_bos)
        scores = causal_scores(block, self.taught[self.few, skipped:], extras)
        is_sink = self._outsized(self.taught)[self.few, skipped:]
        is_sink[:, 0] = True
        on_ghost = (-scores.logsumexp(-1)).sigmoid() * self.teacher_has_ghost
        on_tokens = (scores.softmax(-1) * is_sink[:, None, None]).sum(-1)
        return (on_ghost + (1 - on_ghost) * on_tokens)[..., 1 - skipped :]

    def _refit_attention(
        self, block: Block, extras: Extras, offsets: Offsets, constant: Tensor, wanted: Tensor
    ) -> None:
        readers, writer = block.attention_readers, block.attention_writer
        before = block.input_of(readers[0], self.states, extras)
        if self.rank is None and writer.bias is not None:
            writer.bias += constant
        elif self.previous is not None:  # attention cannot add a constant, so the MLP before it does
            editor = self.previous[-1]
            self.states = self.states + editor.add_constant(constant)
        sample = self._sample(block, readers[0], extras)
        # That constant shifts attention's input, and through the norm it scales it. The readers undo both.
        old_mean, mean = sample.mean(before), sample.mean(sample.inputs)
        for reader in readers:
            weight = weight_of(reader)
            old, new = ((x[self.few] - m) @ weight.T for x, m in ((before, old_mean), (sample.inputs, mean)))
            scale = (old * new).sum() / new.square().sum()
            shift = offsets[reader] + weight @ (old_mean - scale * mean)
            Editor(reader, sample, self.rank).change(matrix=(scale - 1) * weight, constant=shift)
        editor = Editor(writer, self._sample(block, writer, extras), self.rank)
        editor.correct(wanted - self.states - editor.output(), with_constant=editor.has_bias)

    def _refit_mlp(self, block: Block, extras: Extras) -> Editor:
        reader, writer, mlp = block.mlp_readers[0], block.mlp_writer, block.gated_mlp
        inputs, outputs = block.watch(self.states, extras, [reader, writer], [writer, block.module])
        rest, activations = outputs[block.module] - outputs[writer], inputs[writer]
        if mlp is not None and (self.rank is not None or writer.bias is None):
            neurons.make_constant(mlp, Sample(inputs[reader], self.is_ordinary.float()), activations)
        # Asking for no output where the student's is outsized silences the few neurons that make sinks.
        is_outsized = self._outsized(outputs[block.module]) & ~self.is_ordinary
        wanted = (self.taught[:, 1:] - rest) * ~is_outsized[..., None]
        importance = self.is_ordinary + _OUTSIZED_IMPORTANCE * is_outsized
        editor = Editor(writer, Sample(activations, importance), self.rank)
        editor.correct(wanted - editor.output(), with_constant=True)
        self.states = rest + editor.output()
        return editor

    def write_previous(self) -> None:
        if self.previous is None:
            return
        layer, block, editor = self.previous
        self.before_writing(layer.module)
        if self.rank is not None:
            adapters.write(layer, block)
            return
        if block.gated_mlp is not None:
            neurons.balance(block.gated_mlp, editor.sample.inputs[self.is_real].abs().amax(0))
        layer.module.load_state_dict(block.module.state_dict())

    def _sample(self, block: Block, linear: nn.Module, extras: Extras) -> Sample:
        return Sample(block.input_of(linear, self.states, extras), self.is_ordinary.float())

    def _outsized(self, states: Tensor) -> Tensor:
        peaks = states.abs().amax(-1)
        is_real = nn.functional.pad(self.is_real, (states.shape[1] - self.is_real.shape[1], 0), value=True)
        return is_real & (peaks > ALLOWANCE * peaks[is_real].median())
