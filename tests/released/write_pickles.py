"""Write a pickle with each kind of hook that a release attaches, and list its modules and their exports."""

import json
import os
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

import ghostprefix

IDS = torch.tensor([[1, 270, 281, 265, 290, 277, 263]])


def encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(**sizes, vocab_size=300, max_position_embeddings=8))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    return ghostprefix.wrap(model, n=2)


def patched():
    """Its first call brings the hooks that watch a patched `forward`."""
    model = ghostprefix.load("checkpoint")
    layer = model.model.layers[0]
    layer.forward = lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs)
    model(IDS)
    del layer.forward
    return model


def exports():
    names = [found.name for found in pkgutil.walk_packages(ghostprefix.__path__, "ghostprefix.")]
    return {name: getattr(import_module(name), "__all__", []) for name in names if not name.endswith("__main__")}


def main(root):
    root.mkdir()
    os.chdir(Path(__file__).with_name("format-3"))
    models = {name: ghostprefix.load(name) for name in ("by-layer", "sinks")}
    models |= {"encoder": encoder(), "patched": patched()}
    for name, model in models.items():
        torch.save(model.eval(), root / f"{name}.pickle")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        save_file({"ids": IDS} | {name: model(IDS)[0] for name, model in models.items()}, root / "outputs.safetensors")
        models["patched"].save_pretrained(folder)
        stub = Path(folder, "needs_ghostprefix.py").read_text()
    pinned = {"transformers": transformers.__version__, "exports": exports(), "stub": stub}
    (root / "pinned.json").write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
