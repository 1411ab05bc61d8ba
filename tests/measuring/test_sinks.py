"""Sinks are found wherever they are, and the monitor stays true whatever happens to the model while it is open."""

import pytest
import torch
import torch.nn.functional as F

import ghostprefix
from ghostprefix.measuring import attention, report, shares
from tests import own, zoo
from tests.oracle import tokens


class Drawn(own.Mixer):
    """Gives token 9 a higher score."""

    def __init__(self, pull, is_causal):
        super().__init__()
        self.pull, self.is_causal = pull, is_causal

    def mix(self, q, k, v, *_):
        mask = torch.zeros(q.shape[2], q.shape[2]).to(q)
        mask[:, 9] = self.pull
        mask = mask + torch.full_like(mask, -torch.inf).triu(1) if self.is_causal else mask
        return F.scaled_dot_product_attention(0 * q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_sink_in_the_middle_is_found_and_an_even_spread_has_none(is_causal, is_wrapped, monkeypatch):
    monkeypatch.setattr(shares, "_QUERIES_AT_ONCE", 7)
    model, ids = own.net(Drawn(4.0, is_causal), Drawn(0.0, is_causal)), tokens(1, 40)
    model = ghostprefix.wrap(model) if is_wrapped else model
    seen = torch.arange(9, 40) if is_causal else torch.full([40], 39)  # how many other keys each query has
    expected = (torch.e**4 / (torch.e**4 + seen + is_wrapped)).sum().item() / 40
    found = ghostprefix.outliers(model, ids)
    assert [layer["sink_attention"] for layer in found["layers"]] == pytest.approx([expected, 0], 1e-5)
    assert found["sinks"] == [
        {"id": ids[0, 9], "text": str(int(ids[0, 9])), "attention": pytest.approx(expected / 2, 1e-5)}
    ]
    assert found["sink_token_share"] == pytest.approx(1 / 80) and "attention on sinks" in report.tables([found])
    with ghostprefix.Monitor(model, attention=True) as monitor:
        model(ids)
        figures = monitor.read()
    assert [figures[f"sink_attention/{index}"] for index in (0, 1)] == pytest.approx([expected, 0], 1e-5)


@pytest.mark.parametrize("n", [0, 1, 0.5])
def test_the_monitor_agrees_with_outliers_on_padded_rows(n):
    model, ids = zoo.tiny("gpt2", backend="sdpa"), tokens(1, 30)
    for layer in model.transformer.h:  # so that all queries agree
        layer.attn.c_attn.bias.data[: model.config.n_embd] *= 100
    model = ghostprefix.wrap(model, n=n) if n else model
    expected = ghostprefix.outliers(model, ids)["sink_attention"]
    for inputs in ({"input_ids": ids}, {"input_ids": F.pad(ids, (0, 4)), "attention_mask": F.pad(ids * 0 + 1, (0, 4))}):
        with ghostprefix.Monitor(model, attention=True) as monitor:
            model(**inputs)
            assert monitor.read()["sink_attention"] == pytest.approx(expected, 1e-4) and expected > 0


@pytest.mark.draws
@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="encoders are tested from transformers 5 on")
def test_patches_come_as_the_pictures_grid():
    pytest.importorskip("matplotlib")
    model = zoo.tiny("vit")
    side, images = model.config.image_size // model.config.patch_size, torch.randn(2, 3, *[model.config.image_size] * 2)
    found, quiet = (each(model, inputs=(images.double(),)) for each in (ghostprefix.outliers, ghostprefix.attention))
    weights = model(images.double(), output_attentions=True).attentions[0][0].mean((0, 1))
    assert torch.allclose(torch.tensor(found["layers"][0]["attention_by_patch"]).double(), weights[1:].view(side, side))
    assert quiet["grid"] == [side, side] and len(attention.tables(quiet).splitlines()[1].split()) == side
    for figure in (report.figure_of([found]), attention.figure_of(quiet)):
        assert (side, side) in [image.get_array().shape for axes in figure.axes for image in axes.images]


@pytest.mark.parametrize("how", ["wrap", "refit"])
def test_the_model_may_get_its_ghost_while_the_monitor_is_open(sunk, how):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, ids = AutoModelForCausalLM.from_pretrained(sunk), tokens(2, 8)
    with ghostprefix.Monitor(model, attention=True) as monitor:
        getattr(ghostprefix, how)(model, *[AutoTokenizer.from_pretrained(sunk)] if how == "refit" else ())
        model(ids)
        figures = monitor.read()
    with ghostprefix.Monitor(model, attention=True) as monitor:
        model(ids)
        assert figures == pytest.approx(monitor.read()) and figures["ghost_attention"] > 0


def test_the_console_gets_the_overall_figures_and_loggers_each_blocks(llama, tmp_path, capsys):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Logger(TrainerCallback):
        def on_log(self, *args, logs, **_):
            logged.update(logs)

    logged, rows = {}, [{"input_ids": row, "labels": row} for row in tokens(2, 8)]
    arguments = TrainingArguments(tmp_path, max_steps=1, logging_steps=1, report_to="none", use_cpu=True)
    trainer = Trainer(llama, arguments, train_dataset=rows, callbacks=[Logger(), ghostprefix.MonitorCallback()])
    trainer.train()
    printed = capsys.readouterr().out
    assert "block_kurtosis" in printed and "block_kurtosis/0" not in printed
    assert "block_kurtosis/0" in logged and "block_kurtosis/0" in trainer.state.log_history[0]
