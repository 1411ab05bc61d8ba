"""`write FOLDER` in one environment and `read FOLDER` in another. CI does so both ways, with transformers 4 and 5."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "Names refer to objects, and the tide comes in."
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROTARY = {"plain": None, "scaled": LLAMA_3 | {"original_max_position_embeddings": 16}}


def logits(folder):
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(folder)(ids).logits.detach()


def write(root):
    import ghostprefix
    from ghostprefix.saving.portable import save_tokenizer
    from tests import zoo

    for name, scaling in ROTARY.items():
        tokenizer = zoo.byte_level_tokenizer()
        sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
        config = zoo.tiny("llama", **sizes).config.to_dict() | {"rope_theta": 50.0, "rope_scaling": scaling}
        config.pop("rope_parameters", None)
        model = AutoModelForCausalLM.from_config(zoo.tiny("llama").config.from_dict(config)).float()
        model.load_state_dict(zoo.tiny("llama", **sizes).state_dict())
        ghostprefix.wrap(model).save_pretrained(source := root / f"checkpoint-{name}")
        save_tokenizer(tokenizer, source)
        ghostprefix.export(source, root / f"export-{name}")
    torch.save({folder.name: logits(folder) for folder in root.iterdir()}, root / "logits.pt")


def read(root):
    for name, expected in sorted(torch.load(root / "logits.pt").items(), reverse=True):
        if name.startswith("checkpoint"):  # after the exports, which must do without
            import ghostprefix  # noqa: F401
        torch.testing.assert_close(logits(root / name), expected, atol=1e-4, rtol=0, msg=lambda x, n=name: f"{n}: {x}")


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
