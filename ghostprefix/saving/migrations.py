"""Bring what an earlier release stored into today's form, as it is opened. No other file knows an old format."""

import math
import re
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import metadata_load
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback

from ..data.chat import render_chat
from ..data.corpus import Corpus
from ..data.documents import Chat, Document, Exchange
from ..data.encoding import Dialogue, Encoder, learning_after
from ..data.messages import Messages, fields_of
from ..data.reader import Reader
from ..data.rows import Placed
from ..data.sequences import Cutter
from ..ghost import POSITIONS, Refit, layers_of, slot
from ..ghost.attaching import detach
from ..ghost.custom import hooks
from ..options import Json
from ..verification.reference import attention
from . import folding, own_models
from .folding import add_biases, layer_list
from .installing import install_or_defer
from .patches import Method
from .record import KEY, Record, drop_record
from .state import Ghost, Origin, State
from .weights import Sample

_TAG = re.compile(r"ghostprefix-format(\d+)-n(\d+)")  # in the card of a format 1 adapter that was added after `wrap`
_GONE = """ghost.attention ghost.baked ghost.bypass ghost.guard ghost.multihead ghost.own ghost.projections ghost.record
ghost.sinks ghost.witness reference reference.attention saved saved.own_models saved.record saved.sink_export
saved.softmaxes saved.token_export wrapping wrapping.adapter_ghosts wrapping.biases wrapping.folding wrapping.own_models
wrapping.record wrapping.refits wrapping.sink_export wrapping.state wrapping.token_export""".split()
_STILL_USED = {  # by a pickled model, and so not stood in for
    **dict.fromkeys(("_write", "_compare"), own_models),
    **dict.fromkeys(("_add_input_bias", "_add_output_bias"), folding),
    "OwnHooks": hooks,
    "QuietAttention": attention,
}
_MATRIX = re.compile(r"lora_([AB])\.default$")  # A has a row for each rank, and B a column
_COLUMNS_SINCE_2 = """audio audios chosen functions history image images kto_tag label loss_weight system_prompt tools
video videos weight""".split()

# Pickles


class Inert:
    """Stands in for a pickled object of a class that is gone, until `unpickle` has read and dropped it."""

    n = pauses = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__"):  # a pickled hook is one of its private methods
            return self.ask
        raise AttributeError(name)

    def ask(self, *args: Any) -> None:
        """Do nothing."""


class GoneModule:
    """Imports a stand-in for a module that is gone, and that an old pickle names."""

    @classmethod
    def find_spec(cls, name: str) -> ModuleSpec | None:
        vars(slot).update(Slot=Inert, Rows=Inert)  # which such a pickle names next
        loader: Any = cls()
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[2] in _GONE else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python create an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._pickled

    def _pickled(self, name: str) -> Any:
        if name in _STILL_USED:
            return getattr(_STILL_USED[name], name)
        if name[0].isupper():
            return Inert
        raise AttributeError(name)


def unpickle(original: Method, model: Any, fields: Json) -> None:
    """Take the old hooks off a transformers model that was pickled before 0.2, and wrap it again."""
    original(model, fields)
    attributes = vars(model)
    holder = attributes.pop("_ghostprefix_record", None)
    if hasattr(attributes.get("save_pretrained"), "record"):  # format 1 kept it there, and in a tag
        holder = attributes.pop("save_pretrained")
        attributes["model_tags"] = [tag for tag in model.model_tags or () if not _TAG.fullmatch(tag)]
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


# Adapters and int8 folders


def record_in_card(card: Path | None) -> Json | None:
    """Return the record of a format 1 adapter that has it as a tag in its model card."""
    if not card or KEY.encode() not in card.read_bytes():
        return None
    matches = (_TAG.fullmatch(str(tag)) for tag in (metadata_load(card) or {}).get("tags") or [])
    return next(({"format": int(match[1]), "n": int(match[2])} for match in matches if match), None)


def record_from_base(base: Json | None) -> Json | None:
    """Return the record of an adapter that has none. On a base of format 1, it was trained with that one's ghost."""
    return base if base and base["format"] == 1 else None


def migrated_int8_record(record: Json) -> Json:
    return {"may_saturate": True, "location": record["model"]} | record


# Runs


def migrated_run(state: Json, folder: Path, *, has_checkpoint: bool) -> Json:
    """Return the state of a run of any format. What its checkpoints need to resume is under `earlier_release`."""
    if state["format"] == 1:
        _add_what_format_1_lacks(state, folder)
    settings, start = state["settings"], state.get("start") or {}
    if state["format"] == 2 and settings.get("lora") and (start.get("refit") or {}).get("kept"):
        # The adapter held the refit in a frozen half of its ranks, but for the first runs of this format.
        if start.get("rank_is_doubled", "embed" not in str(settings["overrides"].get("lora.target_modules"))):
            state["earlier_release"] = {"doubled_rank": True}
    elif state["format"] == 3 and not settings.get("lora") and state.get("refit_digest"):
        state |= {"earlier_release": {"refit_is_in_the_weights": True}, "refit_digest": None}
    if not has_checkpoint:  # so it starts again
        state.pop("earlier_release", None)
    if start:
        state["start"] = dict.fromkeys(("other_domain", "largest_activation", "refitted")) | start
    if state.get("result"):
        state["result"] = _usual_result(state["result"]) | state["result"]
    return state


def _add_what_format_1_lacks(state: Json, folder: Path) -> None:
    """Add the settings and the schedule that its runs followed and did not store, and the files of a finished one."""
    settings = state["settings"] = {"reader": 1, "load_in_4bit": False, "learn_n": False, **state["settings"]}
    if settings.get("command") in ("finetune", "handover"):
        settings.setdefault("refit", False)
    if isinstance(settings.get("data"), list):  # handover kept both digests there
        settings["data"], settings["held-out data"] = settings["data"]
    steps = settings.get("steps") or math.ceil(settings.get("sequences", 0) / settings.get("batch_size", 1))
    state["schedule"] = {"warmup_steps": min(steps // 20, 100)}
    if settings.get("command") == "handover":
        keys = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
        state["schedule"] = {key: settings["overrides"][key] for key in keys}
    files = [*folder.glob("*.safetensors"), *folder.glob("results.json")]
    state["files"] = {file.name: file.stat().st_size for file in files} or {"model.safetensors": 0}


def _usual_result(result: Json) -> Json:
    """Return the entries of a finished run's result that an earlier release may not have had."""
    if "held_out_tokens" not in result:  # it is not `finetune`'s
        return {"also": [], "learned_n": {}} if "verdict" in result else {}
    unknown, refit = dict.fromkeys(("stock", "after")), result.get("refit")
    return {
        "source_has_ghost": False,
        "scored_tokens": result["held_out_tokens"],
        "other_domain_perplexity": unknown,
        "largest_activation": unknown,
        "refit": None,
        "refitted": {"largest_activation": None} | refit if refit and refit["kept"] else None,
    }


def adapter_to_resume(config: Any, state: Json) -> None:
    """Give a LoRA config the rank that the run's checkpoints have."""
    if "doubled_rank" in state.get("earlier_release", ()):
        growth = 2**0.5 if config.use_rslora else 2  # of alpha, which keeps the scale
        config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
        config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
        config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}


def model_to_resume(model: nn.Module, state: Json, checkpoint: Path) -> list[TrainerCallback]:
    """Make room in a model for all that a run's checkpoint holds, and return the callbacks that the run needs."""
    if "refit_is_in_the_weights" in state.get("earlier_release", ()):
        add_biases_of(model, checkpoint)
    return [FreezeFirstHalf()] if "doubled_rank" in state.get("earlier_release", ()) else []


def add_biases_of(model: nn.Module, checkpoint: Path) -> None:
    """Give a model the biases of a Trainer's checkpoint from before 0.2, which has its refit among its weights."""
    if (checkpoint / "config.json").exists():
        config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        drop_record(config)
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


class FreezeFirstHalf(TrainerCallback):
    """Freezes the first half of a LoRA adapter's ranks, against gradients and weight decay."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.kept = []
        for name, linear in model.named_modules():
            if matrix := _MATRIX.search(name):
                axis, weight = "AB".index(matrix[1]), linear.weight
                linear.register_forward_hook(partial(_with_first_half_detached, axis))
                is_frozen = torch.zeros(weight.shape, dtype=torch.bool, device=weight.device)
                is_frozen.chunk(2, axis)[0].fill_(True)
                if isinstance(weight, DTensor):
                    is_frozen = distribute_tensor(is_frozen, weight.device_mesh, weight.placements)
                self.kept.append((weight, is_frozen, weight.detach().clone()))

    @torch.no_grad()
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        for weight, is_frozen, original in self.kept:
            weight.copy_(original.where(is_frozen, weight))


def _with_first_half_detached(axis: int, linear: Any, args: Any, output: Tensor) -> Tensor:
    frozen, trained = linear.weight.chunk(2, axis)
    return F.linear(args[0], torch.cat([frozen.detach(), trained], axis), linear.bias)


def corpus_to_resume(settings: Json) -> type[Corpus]:
    """Return the class that cuts and splits the data as it was when a run began."""
    return {1: _FirstCorpus, 2: _SecondCorpus}.get(settings.get("reader", 0), Corpus)


class _FirstReader(Reader):
    """Passes over the columns and the files that format 1 did."""

    def file(self, path: Path) -> Iterator[Document]:
        return iter(()) if path.suffix.lower() in (".xlsx", ".zst") else super().file(path)

    def documents(self, rows: Placed) -> Iterator[Document]:
        for place, row in rows:
            if isinstance(row, dict | list):
                row = {name: value for name, value in fields_of(place, row).items() if name not in _COLUMNS_SINCE_2}
            yield from super().documents(iter([(place, row)]))


class _FirstEncoder(Encoder):
    def chat(self, document: Chat | Exchange, messages: Messages, asked: int | None) -> Dialogue:
        prompt = render_chat(self.tokenizer, messages[:asked], add_generation_prompt=True) if asked else ""
        return learning_after(self.encoded(prompt)[0], self.encoded(render_chat(self.tokenizer, messages))[0])


class _FirstCutter(Cutter):
    """Puts no BOS before a later sequence, and cuts a long dialogue wherever a sequence is full."""

    def __init__(self, encoder: Encoder, seq_len: int) -> None:
        super().__init__(_FirstEncoder(encoder.tokenizer), seq_len)
        self.start = []

    def fitted(self, dialogue: Dialogue) -> Iterator[list[int]]:
        return (dialogue.ids[start : start + self.seq_len] for start in range(0, len(dialogue.ids), self.seq_len))


class _FirstCorpus(Corpus):
    reader_type, cutter_type = _FirstReader, _FirstCutter

    def held_out_count(self, count: int, enough: int) -> int:
        return count


class _SecondCorpus(Corpus):
    def held_out_count(self, count: int, enough: int) -> int:
        return super().held_out_count(count, 0)
