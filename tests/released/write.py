"""Write what a release saves and offers, for later releases to be tested on. README.md says how to run it."""

import inspect
import json
import os
import random
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import peft
import surface
import torch
import transformers
from ghostprefix.training.tokenizer import save_sentencepiece
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer

import ghostprefix

WORDS = "the tide came in and boats rose with it while gulls circled over a grey harbour wall".split()
TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
IDS = torch.tensor([[1, 270, 281, 265, 290, 277, 263]])
SHORT = "--seq-len 16 --batch-size 2 --eval-tokens 48 --set save_steps=2"
# Each is run to its end as NAME, and stopped after this many batches as NAME-interrupted.
RUNS = {
    "finetune": (f"finetune base data --lr 1e-2 --set gradient_accumulation_steps=4 {SHORT}", 10),
    "lora": (f"finetune base data --lora --set lora.r=2 --lr 1e-2 --steps 6 --n 2 {SHORT}", 3),
    "handover": (f"handover base --steps 6 --lr 2e-3 {SHORT}", 3),
    "experiment": (f"experiment data/text.txt --steps 4 --seeds 1 --layers 1 --width 32 --vocab-size 300 {SHORT}", 7),
}


def write_base():
    words = random.Random(0)

    def sentence(length):
        return " ".join(words.choices(WORDS, k=length)).capitalize() + "."

    lines = [sentence(9) for _ in range(60)]
    rows = [{"prompt": f"{sentence(3 + 2 * size)}\n", "completion": sentence(12 - size)} for size in range(8)]
    Path("data").mkdir()
    Path("data/text.txt").write_text("\n".join(lines))
    Path("data/exchanges.jsonl").write_text("\n".join(map(json.dumps, rows)))
    save_sentencepiece(lines, 300, Path("base"))
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, vocab_size=300, max_position_embeddings=128, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    model.save_pretrained("base")


def write_models():
    """Returns the logits that each must give."""
    models = {"checkpoint": ghostprefix.load("base", n=2)}
    lora = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False}
    models["adapter"] = ghostprefix.wrap(peft.get_peft_model(ghostprefix.load("base", n=3), peft.LoraConfig(**lora)))
    models["adapter-added-later"] = peft.get_peft_model(ghostprefix.load("base", n=2), peft.LoraConfig(**lora))
    for name, model in models.items():
        model.save_pretrained(name)
    AutoTokenizer.from_pretrained("base").save_pretrained("checkpoint")
    ghostprefix.export("base", "export")
    export = ghostprefix.load("export")
    if "sinks" in inspect.signature(ghostprefix.export).parameters:
        ghostprefix.export("checkpoint", "sinks", sinks=True)
        models["sinks"] = ghostprefix.load("sinks")
    if "learn_n" in inspect.signature(ghostprefix.wrap).parameters:
        models |= write_any_n(lora)
        ghostprefix.quantize("learned", "int8", tokens=256, eval_tokens=64, seq_len=32)
        Path("int8.txt").write_text(ghostprefix.generate("int8", "The tide", max_new_tokens=2), encoding="utf-8")
    torch.save(models["checkpoint"], "checkpoint.pickle")
    torch.save(export, "export.pickle")
    with torch.no_grad():
        logits = {name: model.eval()(input_ids=IDS).logits for name, model in models.items()}
        return logits | {"export": export(torch.cat([torch.tensor([[300]]), IDS], 1)).logits}


def write_any_n(lora):
    models = {"by-layer": ghostprefix.load("base", n=[0, 0.5]), "learned": ghostprefix.load("base", learn_n=True)}
    models["learned-adapter"] = peft.get_peft_model(ghostprefix.load("base", learn_n=True), peft.LoraConfig(**lora))
    for name, model in models.items():
        for log_n in (weight for key, weight in model.named_parameters() if key.endswith("ghost_log_n")):
            log_n.data.normal_()
        model.save_pretrained(name)
    AutoTokenizer.from_pretrained("base").save_pretrained("learned")
    ghostprefix.export("learned", "learned-sinks", sinks=True)
    torch.save(models["learned"], "learned.pickle")
    return models | {"learned-sinks": ghostprefix.load("learned-sinks")}


class Interrupted(BaseException):
    pass


def write_run(name, command, batches):
    surface.run(*command.split(), "-o", name)
    step, left = Trainer.training_step, iter(range(batches))

    def counted(*args):
        if next(left, None) is None:
            raise Interrupted
        return step(*args)

    with patch.object(Trainer, "training_step", counted), suppress(Interrupted):
        surface.run(*command.split(), "-o", f"{name}-interrupted")


def main(root):
    root.mkdir()
    os.chdir(root)
    write_base()
    logits = write_models()
    for name, (command, batches) in RUNS.items():
        write_run(name, command, batches)
    with torch.no_grad():
        logits |= {name: ghostprefix.load(name)(input_ids=IDS).logits for name in ("finetune", "lora", "handover")}
    save_file({"ids": IDS, **logits}, "logits.safetensors")
    commands = {name: command for name, (command, _) in RUNS.items()}
    pinned = {"transformers": transformers.__version__, "runs": commands, "surface": surface.surface("scratch")}
    shutil.rmtree("scratch")
    Path("pinned.json").write_text(json.dumps(pinned, indent=1) + "\n")
    for file in (file for file in root.rglob("*") if file.suffix in (".json", ".md")):
        file.write_text(file.read_text(encoding="utf-8").replace(str(root), "<ROOT>"), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
