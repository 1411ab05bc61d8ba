"""Write a model of one's own whose record has the user's word: python -m tests.released.write_record_6 FOLDER."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import ghostprefix
from tests import own
from tests.oracle import tokens


def wrapped(model):
    return ghostprefix.wrap(model, n=2, inputs=tokens(1, 7), is_attention={"Mixer": False})


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    model = wrapped(own.net(own.Mixer(), own.ByHand()).float())
    save_file(model.state_dict(), folder / "own.safetensors")
    save_file({"own": model(tokens(1, 7)).detach()}, folder / "logits.safetensors")
    torch.save(model, folder / "own.pickle")
