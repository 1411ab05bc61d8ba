import copy
import json

import pytest
import torch
import transformers
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, gradients, tokens

pytestmark = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="encoders are tested from transformers 5 on")
MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
TYPES = ["bert", "roberta", "distilbert", "vit"]


def output(model):
    if model.config.model_type == "vit":
        return model(pixel_values=torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).double())[0]
    return model(input_ids=tokens(2, 7), attention_mask=MASK)[0]


def with_gradients(model):
    (result := output(model)).square().mean().backward()
    return result, gradients(model)


@pytest.mark.parametrize("n", [1, 3, 0.5])
@pytest.mark.parametrize("backend", zoo.few(1, ["eager", "sdpa"]))
@pytest.mark.parametrize("model_type", TYPES)
def test_exact_with_padding_and_gradients(model_type, backend, n):
    assert_exact(zoo.tiny(model_type, backend=backend), with_gradients, n=n)


@pytest.mark.parametrize(
    "head", [None, AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoModelForQuestionAnswering]
)
@pytest.mark.parametrize("model_type", zoo.few(1, TYPES))
def test_every_head_is_saved_and_loaded(model_type, head, tmp_path):
    stock = zoo.tiny(model_type, head=transformers.AutoModel if head and model_type == "vit" else head)
    expected = output(explicit(stock, 2))
    assert error(output(stock), expected) > 1e-3
    ghostprefix.wrap(stock, n=2).save_pretrained(tmp_path)
    for model in (ghostprefix.load(tmp_path), type(stock).from_pretrained(tmp_path)):
        assert type(model) is type(stock) and error(output(model), expected) <= TOLERANCE


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
@pytest.mark.parametrize("model_type", zoo.few(1, ["bert", "distilbert", "vit"]))
def test_an_adapter_added_later_cannot_fill_the_ghost(model_type, options, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        return model

    zoo.tiny(model_type).save_pretrained(tmp_path / "base")
    stock = zoo.HEADS[model_type].from_pretrained(tmp_path / "base")
    assert_exact(stock, lambda model: with_gradients(adapted(model)))
    (model := adapted(ghostprefix.wrap(stock))).save_pretrained(tmp_path / "adapter")
    assert error(output(ghostprefix.load(tmp_path / "adapter")), output(model)) <= TOLERANCE


def test_a_projection_called_on_its_own_is_stock_and_unwrap_leaves_nothing():
    stock = zoo.tiny("vit")
    model, x = ghostprefix.wrap(copy.deepcopy(stock)), torch.randn(1, 3, 64).double()
    own, theirs = (next(m for name, m in each.named_modules() if name.endswith("v_proj")) for each in (model, stock))
    assert own(x).equal(theirs(x))
    assert zoo.fingerprint(ghostprefix.unwrap(model)) == zoo.fingerprint(stock)


@pytest.mark.slow
def test_compiles_without_a_graph_break():
    stock = zoo.tiny("vit", backend="sdpa", num_hidden_layers=1)
    expected = output(explicit(stock))
    torch.compiler.reset()
    assert error(output(torch.compile(ghostprefix.wrap(stock), backend="eager", fullgraph=True)), expected) <= TOLERANCE


def test_outliers_scores_masked_tokens(cli, bert_folder):
    printed = cli("outliers", bert_folder, "--compare", "--tokens", 128, "--seq-len", 32, "--json").stdout
    stock, ghost = json.loads(printed)["models"]
    assert stock["ghost_attention"] == 0 < ghost["ghost_attention"] and stock["perplexity"] != ghost["perplexity"]


def test_masking_hides_what_it_scores(bert_folder):
    from ghostprefix.measuring.measure import masked

    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(bert_folder), tokens(1, 40) + 10
    batch = masked({"input_ids": ids, "labels": ids}, tokenizer)
    is_hidden = batch["input_ids"] == tokenizer.mask_token_id
    assert is_hidden.sum() == 6 and batch["labels"].roll(-1).equal(ids.where(is_hidden, -100))


@pytest.mark.parametrize(
    "command", ["finetune {} {text} -o {out}", "handover {} -o {out} --steps 2", "generate {} Hi", "export {} -o {out}"]
)
def test_commands_for_decoders_refuse_an_encoder(cli, bert_folder, text_file, tmp_path, command):
    pytest.importorskip("accelerate")
    arguments = [word.format(bert_folder, text=text_file, out=tmp_path / "out") for word in command.split()]
    assert "is an encoder" in cli(*arguments, status=2).stderr


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_keeps_the_ghost():
    stock, ids = zoo.tiny("distilbert", backend="sdpa").float(), tokens(2, 7)
    expected = explicit(stock)(ids).logits
    quantized = [torch.ao.quantization.quantize_dynamic(m) for m in (stock, ghostprefix.wrap(copy.deepcopy(stock)))]
    without, ghost = (error(model(ids).logits, expected) for model in quantized)
    assert ghost < without / 2
