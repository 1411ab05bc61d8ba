"""Refits for tiny random models, which have no sink and so would not keep one by themselves."""

import torch
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.ghost import Refit
from ghostprefix.refitting.anatomy import find_attentions, neurons_by_layer
from ghostprefix.refitting.closed_form import closed_form
from ghostprefix.saving.installing import give_refit
from tests import zoo
from tests.oracle import tokens


def some_refit(model, token=5):
    """Return a refit with every kind of change that the model can take."""
    with torch.no_grad():
        attentions = find_attentions(model, 8)
        changes = closed_form(model, attentions, token)
    for each in attentions:  # as the fit adds
        name, bias = each.query_maker.output_bias, each.query_maker.as_bias(each.turning[0].cos() * each.is_query)
        changes[name] = changes.get(name, 0) + bias / 4
    changes |= {f"{each.name}.silenced": torch.tensor([1, token]) for each in neurons_by_layer(model)[0]}
    return Refit(changes | {"bos_reads_as": torch.tensor([tokens(1, 1).item(), token])})


def refitted(model, token=5):
    """Give a wrapped model a refit, whether or not it helps."""
    give_refit(model, some_refit(getattr(model, "get_base_model", lambda: model)(), token))
    return model


def saved(path, model_type, **settings):
    """Save a stock float32 model of two layers with a tokenizer."""
    tokenizer = zoo.byte_level_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2}
    zoo.tiny(model_type, **sizes | settings).float().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path, AutoTokenizer.from_pretrained(path)


def export_as_it_is(*args, **options):
    """Export a stock model with the ghost alone, so that softmax_n's formula on its weights is the right answer."""
    return ghostprefix.export(*args, refit=False, **options)
