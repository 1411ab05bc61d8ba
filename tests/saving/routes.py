"""Run by test_routes.py in a new process: opens each folder by each route, and saves the logits or the error."""

import sys
from pathlib import Path

condition, root = sys.argv[1], Path(sys.argv[2])
if condition == "imported first":
    import ghostprefix
if condition == "not installed":
    sys.modules["ghostprefix"] = None

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: E402

if condition == "imported last":
    import ghostprefix  # noqa: F401


def base():
    return AutoModelForCausalLM.from_pretrained(root / "stock")


def by_its_config(path, **options):
    """As TRL and `transformers serve` do."""
    return getattr(transformers, AutoConfig.from_pretrained(path, **options).architectures[0]).from_pretrained(path)


def loaded_into_base(path):
    (model := base()).load_adapter(str(path))
    return model


CHECKPOINT = {
    "auto": AutoModelForCausalLM.from_pretrained,
    "pipeline": lambda path, **options: transformers.pipeline("text-generation", str(path), **options).model,
    "by its config": by_its_config,
}
ADAPTER = {
    "auto": AutoModelForCausalLM.from_pretrained,
    "pipeline": CHECKPOINT["pipeline"],
    "auto peft": peft.AutoPeftModelForCausalLM.from_pretrained,
    "peft": lambda path: peft.PeftModel.from_pretrained(base(), path),
    "load_adapter": loaded_into_base,
}
results = {}


def attempt(name, route, folder, **options):
    try:
        model = route(root / folder, **options)
        results[f"{folder}: {name}"] = model(input_ids=torch.load(root / "ids"))[0].detach()
        inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        assert type(inner).__module__ == LlamaForCausalLM.__module__ and inner.config.model_type == "llama"
    except Exception as error:
        results[f"{folder}: {name}"] = f"{type(error).__name__}: {error}"


if condition.startswith("trusted"):
    attempt("trusted", CHECKPOINT[condition.partition(": ")[2]], "checkpoint", trust_remote_code=True)
else:
    for folder, routes in {"checkpoint": CHECKPOINT, "adapter": ADAPTER, "adapter-on-checkpoint": ADAPTER}.items():
        for name, route in routes.items():
            if folder != "adapter-on-checkpoint" or name.startswith("auto"):
                attempt(name, route, folder)
    attempt("auto", transformers.AutoModelForSequenceClassification.from_pretrained, "classifier")
    attempt("auto", AutoModelForCausalLM.from_pretrained, "unwrapped")
    results["tokenizer"] = AutoTokenizer.from_pretrained(root / "checkpoint")("Names refer.")["input_ids"]
    attempt("own class", LlamaForCausalLM.from_pretrained, "checkpoint")
    if condition == "not installed":
        attempt("trusted", CHECKPOINT["auto"], "checkpoint", trust_remote_code=True)
torch.save(results, root / condition.replace(":", ""))
