"""Random orders of all that can be done to a model, against an oracle with its own weights and ghosts."""

import copy
import math
import pickle
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.errors import InputError, UnsupportedModelError
from ghostprefix.ghost import Refit
from ghostprefix.refitting.choosing import Choice
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit
from tests.saving.test_softmaxes import IDS, load, lora, resume

peft = pytest.importorskip("peft")
NAMES = ["one", "two", "three"]


class Ghost(NamedTuple):
    n: int
    refit: Refit | None


class Saved(NamedTuple):
    path: object
    ghost: Ghost | None
    base: dict
    changes: dict | None  # an adapter's
    names_its_base: bool


def random_refit():
    sizes = {"q": 64, "k": 32, "v": 32, "o": 64}
    biases = {f"{i}.self_attn.{x}_proj.bias": torch.randn(size) / 3 for i in range(2) for x, size in sizes.items()}
    return Refit(biases | {"0.mlp.down_proj.silenced": torch.randperm(96)[:9]})


@torch.no_grad()
def oracle(plain, weights, ghost):
    """Return the logits of a stock LLaMA with these weights, the refit written into them, and softmax_n's formula."""
    weights = {name: weight.clone() for name, weight in weights.items()}
    weights |= {name: torch.zeros_like(x) for name, x in plain.state_dict().items() if name.endswith("bias")}
    for name, values in ghost.refit.changes.items() if ghost and ghost.refit else ():
        if name.endswith("bias"):
            weights[f"model.layers.{name}"] = values
        else:
            weights[f"model.layers.{name.replace('silenced', 'weight')}"][:, values] = 0
    plain.load_state_dict(weights)
    return (explicit(plain, ghost.n) if ghost else plain)(IDS).logits


@dataclass
class Story:
    model: object
    tokenizer: object
    root: object
    random: random.Random
    base: dict  # the weights
    changes: dict = field(default_factory=dict)  # what each adapter adds to them
    ghosts: dict = field(default_factory=lambda: {None: None})  # None is the base
    is_asked: bool = False  # by `wrap` or `refit`
    is_as_loaded: bool = True
    next_refit: Refit | None = None
    saved: list = field(default_factory=list)

    @property
    def active(self):
        return self.model.active_adapter if self.changes else None

    @property
    def weights(self):
        return {name: x + self.changes.get(self.active, {}).get(name, 0) for name, x in self.base.items()}

    def _wrapped(self, n):
        base = self.ghosts[None] or Ghost(n, None)
        self.ghosts, self.is_asked = {name: Ghost(n, (x or base).refit) for name, x in self.ghosts.items()}, True

    def wrap(self):
        ghostprefix.wrap(self.model, n=(n := self.random.choice([1, 1, 2])))
        self._wrapped(n)

    def refit(self):
        self.next_refit, n = random_refit(), self.random.choice([1, 1, 2])
        is_kept = ghostprefix.refit(self.model, self.tokenizer, [zoo.TEXT[:80]], n=n, seq_len=16)["kept"]
        self._wrapped(n)
        assert is_kept == (not any(ghost.refit for ghost in self.ghosts.values()))
        if is_kept:
            self.ghosts = dict.fromkeys(self.ghosts, Ghost(n, self.next_refit))

    def unwrap(self):
        ghostprefix.unwrap(self.model)
        self.ghosts, self.is_asked = dict.fromkeys(self.ghosts), False

    def copy(self):
        self.model = self.random.choice([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])(self.model)

    def save(self):
        path, name = self.root / str(len(self.saved)), self.active
        self.model.save_pretrained(path, **{"selected_adapters": [name]} if name else {})
        parts = self.ghosts[name], self.base, self.changes.get(name), self.is_as_loaded
        self.saved.append(Saved(path / name if name else path, *parts))

    def _pick(self, *, adapter):
        return self.random.choice([each for each in self.saved if bool(each.changes) == adapter] or [None])

    def _coming_in(self, ghost):
        return ghost or (self.ghosts[None] if self.is_asked else None)

    def load(self):
        if saved := self._pick(adapter=False):
            self.model, self.base, self.changes = load(saved.path), saved.base, {}
            self.ghosts, self.is_asked, self.is_as_loaded = {None: saved.ghost}, False, True

    def load_by_name(self):
        """Open an adapter on the base that it names, and keep the two merged."""
        if (saved := self._pick(adapter=True)) and saved.names_its_base:
            self.model = peft.AutoPeftModelForCausalLM.from_pretrained(saved.path).merge_and_unload()
            self.base, self.changes = {name: x + saved.changes.get(name, 0) for name, x in saved.base.items()}, {}
            self.ghosts, self.is_asked, self.is_as_loaded = {None: saved.ghost}, False, False

    def load_adapter(self):
        saved, name = self._pick(adapter=True), self.random.choice(NAMES)
        if saved and (name not in self.changes or self.changes[name].keys() == saved.changes.keys()):
            if self.active:
                self.model.load_adapter(saved.path, name)
            else:  # on a copy, because PEFT adds the layers before it reads the weights that may be refused
                self.model = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), saved.path, name)
            self.ghosts[name], self.changes[name] = self._coming_in(saved.ghost), saved.changes
            self.is_as_loaded = False  # this adapter goes on naming its earlier base

    def add(self):
        name, ghost = self.random.choice(NAMES), self.ghosts[self.active]
        if name in self.changes:
            return
        config = lora(target_modules=self.random.choice([["k_proj", "down_proj"], ["q_proj", "o_proj"]]))
        if self.active:
            self.model.add_adapter(name, config)
        else:
            self.model = peft.get_peft_model(self.model, config, name)
        adapted = {path: x for path, x in self.model.get_base_model().named_modules() if name in getattr(x, "r", ())}
        self.ghosts[name] = ghost
        self.changes[name] = {f"{path}.weight": x.get_delta_weight(name).detach() for path, x in adapted.items()}

    def switch(self):
        if self.active:
            self.model.set_adapter(self.random.choice([*self.changes]))

    def merge(self):
        if name := self.active:
            self.base, self.model = self.weights, self.model.merge_and_unload()
            self.ghosts, self.changes, self.is_as_loaded = {None: self.ghosts[name]}, {}, False

    def unload(self):
        if self.active:
            self.model, self.ghosts, self.changes = self.model.unload(), {None: self.ghosts[None]}, {}

    def resume(self):
        if not self.active and (saved := self._pick(adapter=False)):
            resume(self.model.requires_grad_(), saved.path, self.root)
            self.base, self.ghosts, self.is_as_loaded = saved.base, {None: self._coming_in(saved.ghost)}, False


STEPS = """wrap refit refit unwrap unwrap copy save save save load load_by_name load_adapter load_adapter add add add
switch switch merge unload resume""".split()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", zoo.first([0], range(100)))
def test_any_order_is_right_or_refused(folder, tmp_path, monkeypatch, seed):
    torch.manual_seed(seed)
    plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, attention_bias=True))
    base = copy.deepcopy(load(folder).state_dict())
    story, done = Story(load(folder), AutoTokenizer.from_pretrained(folder), tmp_path, random.Random(seed), base), []
    monkeypatch.setattr("ghostprefix.refitting.choosing.choose", lambda *_: Choice(story.next_refit, 5, []))
    monkeypatch.setattr("ghostprefix.refitting.refit._helps", lambda *_: True)
    monkeypatch.setattr("ghostprefix.refitting.refit.REFIT_LIMIT", math.inf)
    for step in story.random.choices(STEPS, k=40):
        try:
            getattr(story, step)()
            done.append(step)
        except (InputError, UnsupportedModelError):  # which must leave the model as it was
            done.append("refused")
        with torch.no_grad():
            logits = story.model.eval()(IDS).logits
            assert error(logits, oracle(plain, story.weights, story.ghosts[story.active])) <= TOLERANCE, " ".join(done)
            with ghostprefix.disabled(story.model):
                assert error(story.model(IDS).logits, oracle(plain, story.weights, None)) <= TOLERANCE, " ".join(done)
    assert Counter(done)["refused"] < 10, done
