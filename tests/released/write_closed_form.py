"""Pin each way in which a refit in closed form is stored. README.md says how to run it."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
import write
import write_refits
from safetensors.torch import save_file

import ghostprefix
from tests import refits, zoo

RUNS = {"lora": write_refits.RUNS["lora"]}


def main(root):
    root.mkdir()
    os.chdir(root)
    write.write_base()
    write_refits.train_base()
    write.write_run("lora", RUNS["lora"], 3)
    assert Path("lora/ghostprefix_refit.safetensors").exists()
    models = {"lora": ghostprefix.load("lora")}
    for kind in ("mistral", "qwen3"):
        models[kind] = refits.refitted(ghostprefix.wrap(zoo.tiny(kind, vocab_size=300, num_hidden_layers=1).float()))
        models[kind].save_pretrained(kind)
    ghostprefix.export("lora", "export")
    with torch.no_grad():
        logits = {name: model.eval()(input_ids=write.IDS).logits for name, model in models.items()}
    save_file({"ids": write.IDS, **logits}, "logits.safetensors")
    Path("pinned.json").write_text(
        json.dumps({"transformers": transformers.__version__, "runs": RUNS}, indent=1) + "\n"
    )
    for file in (file for file in root.rglob("*") if file.suffix in (".json", ".md")):
        file.write_text(file.read_text(encoding="utf-8").replace(str(root), "<ROOT>"), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
