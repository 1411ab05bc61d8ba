import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from tests import zoo
from tests.oracle import TOLERANCE, error

peft = pytest.importorskip("peft")
from ghostprefix.training.refit import method, neurons  # noqa: E402
from ghostprefix.training.refit.method import obstacle, refit  # noqa: E402
from ghostprefix.training.refit.regression import Sample  # noqa: E402

REFITTABLE = """apertus apertus1p5_text arcee biogpt bitnet codegen cohere cohere2 cohere_compass_text cwm diffllama
ernie4_5 exaone gemma glm gpt2 gpt_bigcode gpt_neox gptj granite helium hunyuan_v1_dense internlm3 iquestcoder jais2
llama ministral ministral3 mistral modernbert-decoder nanochat nemotron olmo opt persimmon phi phi3 qwen2 qwen3
seed_oss smollm3 stablelm starcoder2 vaultgemma xglm""".split()


@pytest.fixture(scope="module")
def corpus(folder):
    return Corpus.read(None, AutoTokenizer.from_pretrained(folder), 24, max_tokens=2400)


def tiny(model_type, **settings):
    """With a channel that is large on every token, as trained models have. It stands in for missing biases."""
    model = zoo.tiny(model_type, vocab_size=320, **settings).float()
    model.get_input_embeddings().weight.data[:, 0] = 20
    return model


def refitted(model, corpus):
    assert obstacle(model) is None
    refit(model, corpus, special_ids=[], teacher_has_ghost=False)
    return model


@torch.no_grad()
def distance(model, stock, ids):
    """Between last hidden states, where the stock model reads one more token first."""
    expected = stock(ids, output_hidden_states=True).hidden_states[-1][:, 1:]
    return (model(ids[:, 1:], output_hidden_states=True).hidden_states[-1] - expected).norm(dim=-1).median()


@pytest.mark.parametrize(
    "model_type", zoo.first(["llama", "gpt_neox"], ["llama", "qwen2", "qwen3", "phi3", "gpt2", "gpt_neox", "opt"])
)
def test_each_layout_comes_closer_to_the_stock_model_and_stays_exact(corpus, model_type):
    stock, ids = tiny(model_type), next(corpus.batches(32))["input_ids"]
    model = ghostprefix.wrap(copy.deepcopy(stock))
    before = distance(model, stock, ids)
    assert distance(refitted(model, corpus), stock, ids) < before
    assert ghostprefix.verify(model).passed


def test_the_teacher_reads_a_chat_as_it_is_and_plain_text_behind_one_more_token(folder, corpus, monkeypatch):
    """A chat's opening token is its sink, though the tokenizer adds no BOS."""

    def depends_on_the_token_in_front(text):
        heads = []
        for token in (5, 6):
            monkeypatch.setattr(method, "_last_ordinary", lambda *_, token=token: torch.tensor([token]))
            model = refitted(ghostprefix.wrap(tiny("llama", num_hidden_layers=1)), text.part(None, 12))
            heads.append(model.model.layers[0].self_attn.o_proj.weight)
        return not heads[0].equal(heads[1])

    rows = [{"instruction": line[:20], "output": line[20:]} for line in zoo.TEXT.splitlines() if len(line) > 60]
    chats = Corpus.read(rows, AutoTokenizer.from_pretrained(folder), 256)
    assert not chats.start and not depends_on_the_token_in_front(chats) and depends_on_the_token_in_front(corpus)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_under_lora_only_the_adapter_changes(corpus, model_type):
    stock, ids = tiny(model_type), next(corpus.batches(32))["input_ids"]
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(ghostprefix.wrap(copy.deepcopy(stock)), config).eval()
    before = distance(model, stock, ids)
    assert distance(refitted(model, corpus), stock, ids) < before
    assert error(model.unload().state_dict(), stock.state_dict()) == 0


@pytest.mark.parametrize(
    ("model_type", "lora", "reason"),
    [
        ("mixtral", None, "more than one attention and one MLP"),
        ("gemma2", None, "scales or normalizes"),
        ("llama", {"target_modules": ["q_proj"]}, "leaves out"),
        ("llama", {"target_modules": "all-linear", "use_dora": True}, "not plain LoRA"),
    ],
)
def test_what_cannot_be_refitted_is_named(model_type, lora, reason):
    model = ghostprefix.wrap(tiny(model_type))
    assert reason in obstacle(peft.get_peft_model(model, peft.LoraConfig(**lora)) if lora else model)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", zoo.EXACT_DECODERS)
def test_every_type_is_refitted_or_turned_down_as_expected(corpus, model_type):
    model = ghostprefix.wrap(zoo.tiny(model_type).float())
    model.resize_token_embeddings(320, mean_resizing=False)
    assert (obstacle(model) is None) == (model_type in REFITTABLE)
    if model_type not in REFITTABLE:
        return
    few = corpus.part(None, 8)
    assert refitted(model, few)(few[0]["input_ids"][None]).logits.isfinite().all()


@pytest.mark.parametrize("tokens", [10, 40])
def test_the_regression_is_the_same_with_fewer_tokens_than_inputs_or_more(tokens):
    torch.manual_seed(0)
    inputs, targets, change, counts = (
        torch.randn(tokens, 24),
        torch.randn(tokens, 3),
        torch.randn(3, 24),
        torch.rand(tokens),
    )
    gram = inputs.T @ (inputs * counts[:, None] ** 2)
    gram += torch.diag(0.5 * gram.diag().median() + 1e-5 * gram.diag())
    sample, expected = Sample(inputs[None], counts[None]), (targets * counts[:, None] ** 2).T @ inputs @ gram.inverse()
    torch.testing.assert_close(sample.solve(targets[None], 0.5), expected)
    torch.testing.assert_close(
        (effect := sample.effect(change, 0.5)) @ effect.T, change @ gram @ change.T, rtol=1e-4, atol=0
    )


@torch.no_grad()
def test_balancing_lowers_the_peak_and_keeps_the_function(llama):
    mlp, x = llama.model.layers[0].mlp, torch.randn(50, 64, dtype=torch.float64)
    mlp.up_proj.weight[3] *= 100

    def peaks():
        return (mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)).abs().amax(0)

    expected, before = mlp(x), peaks()
    neurons.balance(mlp, before)
    assert error(mlp(x), expected) <= TOLERANCE and peaks().max() < before.max() / 5


@torch.no_grad()
def test_the_constant_neuron_is_steadier_than_what_it_is_made_of():
    mlp = tiny("llama", mlp_bias=True).model.layers[0].mlp
    x = torch.randn(8, 100, 64, generator=torch.Generator().manual_seed(0))
    x[..., 0] = 10 + 0.3 * x[..., 0]
    sample, activations = Sample(x, torch.ones(8, 100)), mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)
    neurons.make_constant(mlp, sample, activations)
    assert error(activations, mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)) < 1e-5
    assert (activations.std((0, 1)) / activations.mean((0, 1)).abs()).min() < (x @ sample.unit).std() / 4


@pytest.mark.slow
@pytest.mark.download
def test_real_layers_lose_their_massive_activations_and_need_the_ghost_for_it(hub):
    name = hub("HuggingFaceTB/SmolLM2-135M")
    stock = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=5, dtype=torch.float32)
    corpus = Corpus.read(None, AutoTokenizer.from_pretrained(name), 64, max_tokens=1792)
    seen, ids = corpus.part(None, 24), next(corpus.part(24, None).batches(4))["input_ids"]
    model, control = refitted(ghostprefix.wrap(copy.deepcopy(stock)), seen), refitted(copy.deepcopy(stock), seen)
    after, before = (m(ids, output_hidden_states=True).hidden_states[4].abs().max() for m in (model, stock))
    assert after < before / 4
    assert distance(model, stock, ids) < distance(control, stock, ids)


def test_heads_whose_scores_are_huge_get_their_offsets(corpus):
    """A constant in the keys leaves stock softmax alone, and makes the ghost take all or nothing, as in Pythia."""
    stock, ids, distances = zoo.tiny("gpt_neox", vocab_size=320).float(), next(corpus.batches(32))["input_ids"], []
    for to_queries, to_keys in ((4, 0), (0, -1000)):
        for layer in stock.gpt_neox.layers:
            layer.attention.query_key_value.bias.data.view(4, 3, 16)[:, :2, -1] += torch.tensor([to_queries, to_keys])
        distances.append(distance(refitted(ghostprefix.wrap(copy.deepcopy(stock)), corpus), stock, ids))
    assert distances[1] < 1.1 * distances[0]


@pytest.mark.slow
@pytest.mark.download
@torch.no_grad()
def test_pythia_keeps_its_quality_also_after_an_end_of_text(hub):
    name = hub("EleutherAI/pythia-70m")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    texts = [zoo.TEXT[start : start + 600] for start in range(0, len(zoo.TEXT), 600)]
    ids = next(Corpus.read(texts[-4:], tokenizer, 192).batches(2))["input_ids"]
    stock = model(ids, labels=ids).loss
    refit(ghostprefix.wrap(model), Corpus.read(texts[:-4], tokenizer, 96), special_ids=[0], teacher_has_ghost=False)
    assert (ids == tokenizer.eos_token_id).any() and (model(ids, labels=ids).loss - stock).exp() < 1.25
