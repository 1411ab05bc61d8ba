"""Every option, with its default, its limits and its meaning.

A command's class here gives its Python function a signature and a docstring, and the command line its flags. Nothing
here imports torch, so `--help` is quick.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from os import PathLike
from typing import Any, NamedTuple, ParamSpec, TypeVar

from typing_extensions import dataclass_transform

from .errors import InputError

Name = str | PathLike[str]  # of a file, a folder, or something on the hub
Asked = float | Sequence[float] | None  # an n, as a user gives it
Data = Name | Iterable[Any] | None  # a file, a folder, a hub data set or rows in memory
Json = dict[str, Any]
Parameters = ParamSpec("Parameters")
Given = TypeVar("Given")
Result = TypeVar("Result")


def option(default: Any, meaning: str, *, least: float | None = None, most: float = math.inf, **flag: Any) -> Any:
    """Declare a keyword argument. `flag` is passed to click, and `flags=""` keeps it off the command line."""
    return field(default=default, metadata={"meaning": meaning, "least": least, "most": most, "flag": flag})


def argument(meaning: str, *, default: Any = MISSING, kw_only: bool, flags: str = "") -> Any:
    """Declare a positional argument. A type checker sees that only if `kw_only=False` is spelled out."""
    return field(default=default, kw_only=kw_only, metadata=option(None, meaning, flags=flags).metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(argument,))
class Options:
    """Makes each subclass a frozen dataclass, which checks its values as it is built."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for each in declared(type(self)):
            value, name = getattr(self, each.name), "--" + each.name.replace("_", "-")
            choices = each.metadata["flag"].get("choices")
            if choices and isinstance(value, str) and value not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
            if each.metadata["least"] is not None:
                require_number(name, value, each.metadata["least"], each.metadata["most"])


def declared(options: Any) -> list[Field[Any]]:
    """Return a class's fields: the positional ones, then its own, then those that it shares with other commands."""
    order = [name for cls in options.__mro__ for name in inspect.get_annotations(cls)]
    return sorted(fields(options), key=lambda each: order.index(each.name) if each.kw_only else -1)


def require_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    """Raise unless a value is None or within its limits. If `least` is an int, it must be one too."""
    kind, described = (int, "a whole number") if isinstance(least, int) else (int | float, "a number")
    if value is not None and not (isinstance(value, kind) and least <= value < most):
        limit = f" and under {most:,}" if most < math.inf else ""
        raise InputError(f"{name} must be {described}, {least:g} or more{limit}, not {value!r}.")


def takes(options: Callable[Parameters, Given]) -> Callable[[Callable[[Given], Result]], Callable[Parameters, Result]]:
    """Make a function of an options object public. Its signature and its docstring's arguments are that class's."""

    def decorate(function: Callable[[Given], Result]) -> Any:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Result:
            return function(options(*args, **kwargs))

        parameters = inspect.signature(options).parameters
        ordered = [parameters[each.name] for each in declared(options)]
        vars(public)["__signature__"] = inspect.signature(function).replace(parameters=ordered)
        meanings = "".join(f"    {each.name}: {each.metadata['meaning']}\n" for each in declared(options))
        public.__doc__ = str(inspect.getdoc(function)).replace("Returns:", f"Args:\n{meanings}\nReturns:")
        return public

    return decorate


def numbers(text: str) -> Asked:
    """Parse one number, or several with commas between them."""
    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers with commas between them.") from None


# What several commands share.


class FromTheHub(Options):
    revision: str | None = option(None, "The branch, tag or commit to load from the hub.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")


class Loading(FromTheHub):
    dtype: Any = option("auto", "The type to load the weights in.", choices=("auto", "float32", "bfloat16", "float16"))
    device: str | None = option(None, "The device to run on, such as cpu or cuda:1. The default is a GPU, if any.")


class WithN(Options):
    n: Asked = option(
        None,
        "The n of softmax_n, such as 0.5, or one for each layer, such as 0,1,1,0. The default is what was saved, or 1.",
        type=numbers,
        metavar="N",
    )


class LearningN(WithN):
    learn_n: bool | None = option(None, "Give each head an n to train, which starts from n.", flags="--learn-n")


class Untested(Options):
    allow_untested: bool = option(False, "Accept an untested model type or custom code. Run `verify` on it first.")


class Refitting(WithN, Untested, Loading):
    refit: bool = option(True, "Refit a stock model that gets the ghost. Without that, it is only wrapped.")


class Controlled(Options):
    ghost: bool = option(True, "Use the ghost. Without it, the result is a control with stock softmax.")


class Reading(Options):
    text_column: str | None = option(None, "The column of the data to read as plain text.", metavar="NAME")
    encoding: str | None = option(None, "The encoding of text files, such as cp1252, if not Unicode.", metavar="NAME")


class Seeded(Options):
    seed: int = option(0, "The seed of the random numbers.", least=0, most=2**32)


class Windowed(Options):
    window: int | None = option(
        None, "Keep only this many of the last tokens, and go on past the model's context in fixed memory.", least=2
    )


class OfAModel(Options):
    name_or_path: Name = argument("A hub name, a checkpoint folder or an adapter folder.", kw_only=False)


class Writing(Options):
    output_dir: Name = argument("A new or empty folder for the result.", flags="-o --output-dir", kw_only=False)


class Plotting(Options):
    plot: Name | None = option(None, "A PNG, SVG or PDF file to draw the figure in.", metavar="FILE")


class InMemory(Options):
    inputs: Any = option(None, "The arguments to call a model in memory with, as a tuple or a dict.", flags="")


class Cutting(Reading):
    seq_len: int | None = option(None, "The most tokens in a sequence. The default is 256.", least=2)


SEQ_LEN = 256

# The commands that train.


class Plan(NamedTuple):
    """The defaults of a run that depend on the command, the device and the model."""

    steps: int | None  # None is one pass over the data
    seq_len: int
    batch_size: int
    lr: float
    lora_lr: float | None = None


# An option -> the fields of TrainingArguments through which `--set` says the same.
SET_BY = {
    "steps": ("max_steps", "num_train_epochs"),
    "lr": ("learning_rate",),
    "batch_size": ("per_device_train_batch_size",),
    "seed": ("seed",),
}
LORA = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


class Training(Reading, Seeded, LearningN, Untested, Loading, Writing):
    steps: int | None = option(None, "The number of optimizer steps.", least=1)
    seq_len: int | None = option(None, "The most tokens in a sequence.", least=2)
    batch_size: int | None = option(None, "The number of sequences in a step, on each device.", least=1)
    lr: float | None = option(None, "The peak learning rate.", least=1e-12)
    data: Data = argument("The text to train on, as for `finetune`.", default=None, kw_only=False)
    eval_data: Name | None = option(None, "The text to score on. The default is the data's last 5%.", metavar="DATA")
    eval_tokens: int = option(4096, "About how many tokens to score at most.", least=1)
    overrides: Json | None = option(
        None, 'Other fields of `TrainingArguments`, or of `LoraConfig` as `{"lora.r": 8}`. This is `--set`.', flags=""
    )
    resume: bool = option(False, "Continue the run in the output folder, if there is one.")
    # Options of some of these commands, and what the others do.
    lora = gradient_checkpointing = assistant_only = False
    penalty = 0.0


def _with_default(options: type[Options], name: str, default: Any) -> Any:
    """Declare an option as another class does, but for its default."""
    return field(default=default, metadata=next(each.metadata for each in declared(options) if each.name == name))


class Tuning(Training, Controlled, Refitting, OfAModel):
    lora: bool = option(False, "Train a LoRA adapter, and leave the model's weights as published.")
    penalty: float = option(0.0, "The weight of a loss on massive activations.", least=0.0)


class Finetune(Tuning):
    data: Name = argument("A file of text, chats or rows, a folder of those, or a hub data set.", kw_only=False)
    eval_tokens: int = _with_default(Training, "eval_tokens", 8192)
    load_in_4bit: bool = option(False, "Train LoRA over weights in 4 bits, as QLoRA does.")
    gradient_checkpointing: bool = option(False, "Compute activations twice, to save their memory.")
    assistant_only: bool = option(False, "Learn only the assistant's turns of a chat.")
    monitor: bool = option(False, "Log the figures of `Monitor` beside the loss.")
    dry_run: bool = option(False, "Only read the data, and show its counts and its first example.")


FINETUNE = Plan(steps=None, seq_len=SEQ_LEN, batch_size=4, lr=5e-5, lora_lr=3e-4)
FINETUNE_ON_A_GPU = FINETUNE._replace(seq_len=1024)


class Handover(Tuning):
    eval_tokens: int = _with_default(Training, "eval_tokens", 2048)
    penalty: float = _with_default(Tuning, "penalty", 0.3)


# After a refit, training only polishes. Without one, it has to move the sink.
HANDOVER = Plan(steps=48, seq_len=96, batch_size=4, lr=5e-5, lora_lr=2e-4)
HANDOVER_WITHOUT_REFIT = HANDOVER._replace(steps=160, lr=2e-4, lora_lr=1e-3)
HANDOVER_OF_HUGE_SCORES = HANDOVER._replace(lr=5e-6, lora_lr=2e-5)


class Experiment(Training):
    task: str = option(
        "text", "Learn the data, or a toy task on which a sink grows in seconds.", choices=("text", "backcopy")
    )
    origin: Name | None = option(
        None, "Weights or a config.json to start from, in place of a new small LLaMA.", flags="--from", metavar="MODEL"
    )
    seeds: int = option(3, "The number of pairs of runs. It takes 3 to tell a difference from chance.", least=1)
    layers: int | None = option(None, "The new model's depth. The default is 4, or 1 for backcopy.", least=1)
    width: int | None = option(None, "The new model's width. The default is 128, or 32 for backcopy.", least=1)
    vocab_size: int = option(2048, "The size of the tokenizer that is trained on the data.", least=300)
    also: Sequence[Asked | str] = option(
        (),
        'More arms to compare with stock softmax, each an n or "learned".',
        type=lambda text: text if text == "learned" else numbers(text),
        multiple=True,
        metavar="N|learned",
    )
    weight_decay: float | None = option(None, "The weight decay. The default is 0, or 0.2 for backcopy.", least=0.0)


EXPERIMENT = Plan(steps=200, seq_len=128, batch_size=8, lr=3e-3)
EXPERIMENT_FROM_WEIGHTS = EXPERIMENT._replace(lr=1e-4)
BACKCOPY = Plan(steps=1500, seq_len=32, batch_size=16, lr=2e-2)

# The other commands.


class Verify(InMemory, LearningN, Loading):
    model: Any = argument(
        "A model in memory, a hub name or a folder. The default is small built-in ones.", default=None, kw_only=False
    )
    tokenizer: Any = option(None, "The model's tokenizer. Without one, the input is random tokens or pixels.", flags="")
    text: str | None = option(None, "The text to check on, in place of a built-in sentence.")
    progress: bool = option(False, "Show progress on stderr.", flags="")


class Generate(Windowed, Seeded, Refitting, OfAModel):
    prompt: str | Sequence[Json] = argument("The text to continue, or a chat as a list of messages.", kw_only=False)
    chat: bool = option(False, "Send the prompt as a user's message, through the chat template.")
    system: str | None = option(None, "A system message to start the chat with.")
    max_new_tokens: int = option(128, "The most tokens to generate.", least=1)
    temperature: float = option(0.0, "The temperature to sample at. 0 takes the likeliest token.", least=0.0, most=1e6)
    on_text: Callable[[str], Any] | None = option(None, "Called with each piece of text as it comes.", flags="")
    ghost: bool | None = option(None, "Run with or without the ghost. The default is as the model was saved.")


class Attention(InMemory, Plotting, Refitting):
    model: Any = argument("A model in memory, your own too, or a hub name or a folder.", kw_only=False)
    prompt: Any = argument(
        "A text, or a tensor with one row of ids. Give this or `inputs`.", default=None, kw_only=False
    )
    tokenizer: Any = option(None, "The tokenizer of a model in memory, for a text and for a refit.", flags="")


class Measuring(Cutting, Loading):
    data: Any = option(None, "The text to measure on. The default is Python's reference text.", metavar="DATA")
    calibration_data: Any = option(None, "Other text, from which some 8-bit figures take ranges.", metavar="DATA")
    tokens: int = option(4096, "About how many tokens to measure on at most.", least=1)
    progress: bool = _with_default(Verify, "progress", False)


class _MeasuredModel(Options):
    model: Any = argument("A model in memory, your own too, or a hub name or a folder.", kw_only=False)
    tokenizer: Any = argument(
        "The tokenizer of a model in memory, or in its place a tensor of ids.", default=None, kw_only=False
    )


class Outliers(Measuring, InMemory, _MeasuredModel):
    data: Any = argument(
        "A file, a folder, a hub data set or a tensor of ids. The default is built in.", default=None, kw_only=False
    )
    blocks: Any = option(None, "The modules whose outputs to measure, as for `Monitor`.")


class SideBySide(Measuring, Plotting, Refitting):
    """The options of the command `outliers`, which takes several models."""

    compare: bool = option(False, "Show each model both without and with the ghost.")


class Export(Windowed, Refitting, Writing, OfAModel):
    merge: bool = option(False, "Only merge the adapter, into a checkpoint that still needs ghostprefix.")
    sinks: bool = option(False, "Make the ghost an architecture's own attention sinks, which is safer than a token.")
    for_llama_cpp: bool = option(False, "Lay the ghost token out for llama.cpp's converter, and not for transformers.")
    bos_in_prompts: bool = option(False, "Promise to start llama.cpp's raw prompts with the model's BOS.")


class Quantize(Cutting, Controlled, Seeded, Untested, FromTheHub, Writing, OfAModel):
    activations: str | None = option(
        None,
        'What to round: the inputs of the "linear" maps, or "all", which adds their outputs and the residual sums. '
        "The default is the stricter that keeps perplexity within 5% of the source's.",
        choices=("linear", "all"),
    )
    symmetric: bool = option(False, "Use signed bytes without zero points, as some NPUs need.")
    data: Name | None = option(None, "The text to calibrate on. The default is the model's samples.", metavar="DATA")
    tokens: int = option(16_384, "About how many tokens to calibrate on at most.", least=1)
    eval_data: Name | None = option(
        None, "The text to score on. The default is the data's end, or else Python's reference text.", metavar="DATA"
    )
    eval_tokens: int = _with_default(Training, "eval_tokens", 4096)
