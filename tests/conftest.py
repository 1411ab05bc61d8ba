import gc
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from ghostprefix.cli.terminal import main
from ghostprefix.output import figures
from ghostprefix.refitting import decoders
from tests import zoo

FAMILIES = {
    "llama": ("llama", {}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
}
# Tiny models lose more to threads than they gain.
torch.set_num_threads(1)
_SHORT_FIT = {"_FIRST_STEPS": 4, "_LAST_STEPS": 4, "_LONG": 24}
_WHOLE_FIT = {name: vars(decoders)[name] for name in _SHORT_FIT}
vars(decoders).update(_SHORT_FIT)
CORE = ["llama_biased-sdpa", "gpt2-eager", "gpt_neox-sdpa"]


@pytest.fixture(params=zoo.first(CORE, [f"{family}-{backend}" for family in FAMILIES for backend in ("eager", "sdpa")]))
def stock(request):
    """Each core family under each back end."""
    family, backend = request.param.split("-")
    model_type, settings = FAMILIES[family]
    return zoo.tiny(model_type, backend=backend, **settings)


@pytest.fixture
def llama():
    return zoo.tiny("llama", backend="sdpa", attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved float32 LLaMA with a byte-level tokenizer and a chat template. Do not write to it."""
    path = tmp_path_factory.mktemp("llama")
    tokenizer = zoo.byte_level_tokenizer()
    settings = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 256}
    zoo.tiny("llama", **settings).float().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def sunk(folder, tmp_path_factory):
    """A LLaMA that has learned `zoo.TEXT`, and that `wrap` alone ruins: its scores are all far below the ghost's."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, attention_bias=True))
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict(), strict=False)
    ids = torch.tensor(tokenizer(zoo.TEXT)["input_ids"]).unfold(0, 16, 16)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in ids.split(16) * 4:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    for attention in (layer.self_attn for layer in model.model.layers):  # in each head's slowest channel
        attention.q_proj.weight.data[15::16], attention.q_proj.bias.data[15::16] = 0, 1
        attention.k_proj.bias.data[15::16] -= 60
    model.save_pretrained(path := tmp_path_factory.mktemp("sunk"))
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    if zoo.IS_TRANSFORMERS_4:
        pytest.skip("encoders are tested from transformers 5 on")
    path, tokenizer = tmp_path_factory.mktemp("bert"), zoo.byte_level_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>", "sep_token": "</s>"})
    zoo.tiny("bert", vocab_size=len(tokenizer), num_hidden_layers=2).float().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(zoo.TEXT, encoding="utf-8")
    return path


@pytest.fixture
def cli():
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        if not status and "The sink did not move" in result.stderr and "--no-ghost" not in arguments:
            status = 1  # a tiny model has no sink that `handover` could move
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def hub():
    """Returns the name of a hub model, or skips if it cannot be had. CI must have it."""

    def require(name):
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            if os.environ.get("GHOSTPREFIX_REQUIRE_DOWNLOADS"):
                raise
            pytest.skip(f"{name} is not cached, and the hub is out of reach")
        return name

    return require


@pytest.fixture(autouse=True)
def _no_rendering(request, monkeypatch):
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(figures, "save", lambda figure, path: Path(path).touch())


@pytest.fixture(autouse=True)
def _short_fits(request):
    """Fit in a few steps, except in slow tests, which may have real weights or compare with another process."""
    vars(decoders).update(_WHOLE_FIT if request.node.get_closest_marker("slow") else _SHORT_FIT)
    yield
    vars(decoders).update(_SHORT_FIT)


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any model's weights are read."""
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("the weights were loaded"))


def pytest_runtest_setup(item):
    gc.freeze()  # or each full collection, which every Trainer asks for, walks all that has been imported
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # marked here, because the files that pin a release are never rewritten
        if item.originalname == "test_all_that_was_offered_still_is":
            item.add_marker(pytest.mark.slow)
