"""Bring what an earlier release stored into today's form, as it is opened. moved.py has the names in its pickles."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..ghost import POSITIONS, Refit, layers_of
from ..ghost.attaching import detach
from .api import install_or_defer
from .folding import add_biases, layer_list
from .record import TAG, Record, drop_record
from .state import Ghost, Origin, State
from .weights import Sample


def migrate_pickle(model: Any) -> None:
    """Take the old hooks off a transformers model that was pickled before 0.2, and wrap it again."""
    attributes = vars(model)
    holder = attributes.pop("_ghostprefix_record", None)
    if hasattr(attributes.get("save_pretrained"), "record"):  # format 1 kept it there, and in a tag
        holder = attributes.pop("save_pretrained")
        attributes["model_tags"] = [tag for tag in model.model_tags or () if not TAG.fullmatch(tag)]
    if holder is None:
        return
    detach(model)
    record = Record(**vars(holder.record))
    state = State.new(model, record, Ghost(record))
    if not getattr(holder, "is_by_loading", False):
        state.origin = Origin.LOAD if getattr(holder, "is_as_saved", False) else Origin.WRAP
    if table := attributes.pop("_ghostprefix_softmaxes", None):
        state.owner = table.owner
        for name, each in table.records.items():
            state.ghosts[name] = each and Ghost(Record(**vars(each)), log_n=table.log_n.get(name, ()))
    if refits := attributes.pop("_ghostprefix_refits", None):
        for handle in refits.handles:
            handle.remove()
        for name, old in refits.by_name.items():
            if old and (ghost := state.ghosts.get(name)):
                changes = old.biases | {f"{path}.silenced": neurons for path, neurons in old.silenced.items()}
                changes |= {POSITIONS: torch.tensor(True)} if old.skips_first_position else {}
                state.ghosts[name] = Ghost(ghost.record, Refit(changes), ghost.log_n)
    if attributes.pop("_ghostprefix_unsaved_refit", None):
        state.base_sample = Sample({}, has_changed=True)
    install_or_defer(model, state)


def add_biases_of(model: nn.Module, checkpoint: Path) -> None:
    """Give a model the biases of a Trainer's checkpoint from before 0.2, which has its refit among its weights."""
    if (checkpoint / "config.json").exists():
        drop_record(config := transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False))
        with torch.device("meta"):
            shapes = {name: weight.shape for name, weight in type(model)(config).state_dict().items()}
    else:
        from torch.distributed.checkpoint import FileSystemReader

        sharded: Any = FileSystemReader(checkpoint / "pytorch_model_fsdp_0").read_metadata().state_dict_metadata
        shapes = {name.removeprefix("model."): entry.size for name, entry in sharded.items()}
    biases: dict[str, list[int]] = {}
    for index, layer in enumerate(layers_of(model)):
        matches = (re.fullmatch(rf"{re.escape(layer.name)}\.(.*bias)", name) for name in shapes)
        biases |= {f"{index}.{match[1]}": [*shapes[match[0]]] for match in matches if match}
    buffers = {name for name, _ in layer_list(model).named_buffers()}
    add_biases(model, {name: shape for name, shape in biases.items() if name not in buffers})
