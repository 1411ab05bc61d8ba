"""Pin runs that began with a least-squares refit, and what their release offered. README.md says how to run it."""

import json
import os
import shutil
import sys
from pathlib import Path

import surface
import torch
import transformers
import write
import write_pickles
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from tests import own

SHORT = "--steps 6 --seq-len 16 --batch-size 2 --eval-tokens 48 --n 40 --set save_steps=2 --set weight_decay=1"
RUNS = {
    "finetune": f"finetune base data --lr 1e-3 {SHORT}",
    "lora": f"finetune base data --lora --set lora.r=4 --lr 1e-2 {SHORT}",
    "handover": f"handover base data --lora --set lora.r=4 {SHORT}",
}


def train_base():
    """Teach the model its text, so that many ghosts cost it enough for a refit to be made."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")
    model.get_input_embeddings().weight.data[:, 0] = 2
    ids = torch.tensor(tokenizer(Path("data/text.txt").read_text())["input_ids"]).unfold(0, 16, 16)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in ids.split(16) * 12:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained("base")


def write_own_models():
    """A pickle for each kind of hook on a model of one's own. Returns the logits that each must give."""
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    models = {"own": own.net(), "multihead": own.randomised(torch.nn.Sequential(torch.nn.Embedding(96, 16), layer))}
    for name, model in models.items():
        torch.save(ghostprefix.wrap(model.eval(), n=0.5, learn_n=True, inputs=write.IDS % 96), f"{name}.pickle")
    return {name: model(write.IDS % 96) for name, model in models.items()}


def main(root):
    root.mkdir()
    os.chdir(root)
    write.write_base()
    train_base()
    for name, command in RUNS.items():
        write.write_run(name, command, 3)
    for name in ("finetune", "lora"):
        assert json.loads(Path(name, "ghostprefix_run.json").read_text())["result"]["refit"]["kept"]
    with torch.no_grad():
        logits = {name: ghostprefix.load(name)(input_ids=write.IDS).logits for name in RUNS} | write_own_models()
    save_file({"ids": write.IDS, **logits}, "logits.safetensors")
    pinned = {"transformers": transformers.__version__, "runs": RUNS, "surface": surface.surface("scratch")}
    shutil.rmtree("scratch")
    Path("pinned.json").write_text(json.dumps(pinned | {"exports": write_pickles.exports()}, indent=1) + "\n")
    for file in (file for file in root.rglob("*") if file.suffix in (".json", ".md")):
        file.write_text(file.read_text(encoding="utf-8").replace(str(root), "<ROOT>"), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
