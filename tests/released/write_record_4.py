"""Pin a pickle of each kind of model, and folders with a refit in their weights. Run it at commit c93ef64."""

import json
import os
import sys
from pathlib import Path

import peft
import torch
import transformers
import write
import write_pickles
import write_refits
from safetensors.torch import save_file

import ghostprefix
from tests import own, refits, zoo

RUNS = {"finetune": write_refits.RUNS["finetune"]}
SMALL = {"vocab_size": 300, "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules="all-linear")


def with_two_adapters():
    """The active one has a refit and a learned n. The other one, and the base, are stock."""
    model = peft.get_peft_model(ghostprefix.load("base", learn_n=True), lora())
    for log_n in ghostprefix.ghost.learned_in(refits.refitted(model)).values():
        log_n.data.normal_()
    model.save_pretrained("scratch/learned")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), lora(), "stock")
    model.load_adapter("scratch/learned", "default")
    model.set_adapter("default")
    return model


def transformers_models():
    gpt2 = zoo.tiny("gpt2", vocab_size=300, n_layer=1, n_embd=8).float()
    ghostprefix.export("finetune", "scratch/token")
    ghostprefix.export("finetune", "scratch/sinks", sinks=True)
    return {
        "wrapped": ghostprefix.load("base", n=[0, 0.5]),
        "refitted": refits.refitted(ghostprefix.load("base")),
        "refitted-qwen3": refits.refitted(ghostprefix.wrap(zoo.tiny("qwen3", **SMALL).float())),
        "refitted-gpt2-lora": refits.refitted(peft.get_peft_model(ghostprefix.wrap(gpt2), lora())),
        "two-adapters": with_two_adapters(),
        "token": ghostprefix.load("scratch/token"),
        "sinks": ghostprefix.load("scratch/sinks"),
        "encoder": write_pickles.encoder(),
    }


def own_models():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    models = {"own": own.net(), "by-hand": own.net(own.ByHand())}
    models["multihead"] = own.randomised(torch.nn.Sequential(torch.nn.Embedding(96, 16), layer))
    return {name: ghostprefix.wrap(x.eval(), n=0.5, learn_n=True, inputs=write.IDS % 96) for name, x in models.items()}


@torch.no_grad()
def write_pickles_and_outputs():
    outputs = {"ids": write.IDS, "finetune": ghostprefix.load("finetune")(write.IDS).logits}
    for name, model in transformers_models().items():
        ids = torch.nn.functional.pad(write.IDS, (40 * (name == "token"), 0), value=300)
        outputs[name] = model.eval()(input_ids=ids)[0]
        torch.save(model, f"{name}.pickle")
        if name == "two-adapters":
            model.set_adapter("stock")
            outputs["stock adapter"] = model(input_ids=ids).logits
    for name, model in own_models().items():
        outputs[name] = model(write.IDS % 96)
        torch.save(model, f"{name}.pickle")
    save_file(outputs, "logits.safetensors")


def main(root):
    root.mkdir()
    os.chdir(root)
    write.write_base()
    write_refits.train_base()
    write.write_run("finetune", RUNS["finetune"], 3)
    assert json.loads(Path("finetune/config.json").read_text())["attention_bias"]
    write_pickles_and_outputs()
    write.shutil.rmtree("scratch")
    pinned = {"transformers": transformers.__version__, "runs": RUNS}
    Path("pinned.json").write_text(json.dumps(pinned, indent=1) + "\n")
    for file in (file for file in root.rglob("*") if file.suffix in (".json", ".md")):
        file.write_text(file.read_text(encoding="utf-8").replace(str(root), "<ROOT>"), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
