"""Write the int8 folder's config for onnxruntime-genai, and its README.md with programs that run it there."""

from pathlib import Path
from typing import Any

from ..data.chat import render_chat
from ..data.encoding import Encoder
from ..errors import InputError
from ..ghost import context_of
from ..options import Json
from ..output import cards
from ..saving.portable import end_tokens
from .engine import CHUNK, EXACT_SUMS, MODEL_FILE, PAST, PRESENT, exact_sums_setting, rotary_switch
from .report import summary

GENAI_FILE = "genai_config.json"
_USUAL_LENGTH = 2048  # it allocates the cache for `max_length` at once, which for a whole context may be gigabytes
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


_ROUNDED = {"linear": "inputs of the linear maps", "all": "linear maps' inputs and outputs, and the residual sums"}
_OPENING = """\
import onnxruntime_genai as og
from transformers import AutoTokenizer

model, tokenizer = og.Model("."), AutoTokenizer.from_pretrained(".")
"""
_CONTINUING = """\
params = og.GeneratorParams(model)
params.set_search_options(max_length=min(len(ids) + {new_tokens}, {context}), chunk_size={chunk})
generator = og.Generator(model, params)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
"""
_PROMPT = """\
ids = tokenizer.encode("Once upon a time")
{continuing}print(tokenizer.decode(generator.get_sequence(0), skip_special_tokens=True))
"""
_CHAT = """\
messages = []
for question in ("My name is Ada. What is the capital of France?", "What is my name?"):
    messages.append({{"role": "user", "content": question}})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = {start}tokenizer.encode(text, add_special_tokens=False)
{continuing}    answer = tokenizer.decode(generator.get_sequence(0)[len(ids) :], skip_special_tokens=True)
    messages.append({{"role": "assistant", "content": answer}})
    print(answer)
"""
_WHY = """\
The tokenizer is transformers', because the engine's own drops a BOS and adds spaces after special tokens. The cache is
allocated for `max_length` at once. `chunk_size` keeps a long prompt's memory from growing with its square; it takes
no batch."""


def config_for(config: Any, settings: Any, shapes: Json, result: Json) -> Json | None:
    """Return the config for a graph whose inputs have these `shapes`, and whose record is `result`.

    It is None if the layers' caches differ, which that runner cannot hold.
    """
    caches = [(shape[1], shape[3]) for name, shape in shapes.items() if name.startswith(PAST)]
    if len(set(caches)) > 1:
        return None
    ends = end_tokens(settings) or end_tokens(config) or [0]
    context = rotary_switch(config) or context_of(config) or 2048  # it would keep a stale cache past the switch
    options = {
        "provider_options": [],
        "enable_mem_pattern": False,  # which is planned anew at each length, and so at each token
        EXACT_SUMS: exact_sums_setting(result["may_saturate"]),
    }
    decoder = {
        "filename": MODEL_FILE,
        "session_options": options,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": len(caches) // 2,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": caches[0][0],
        "head_size": caches[0][1],
        "inputs": {name: name for name in shapes if not name.startswith(PAST)}
        | {f"past_{kind}_names": f"{PAST}.%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"{PRESENT}.%d.{kind}" for kind in ("key", "value")},
    }
    tokens = {f"{name}_token_id": getattr(settings, f"{name}_token_id") for name in ("bos", "pad")}
    tokens = {name: ends[0] if token is None else token for name, token in tokens.items()} | {"eos_token_id": ends}
    model = {"type": "llama", "vocab_size": config.vocab_size, "context_length": context, **tokens, "decoder": decoder}
    search = {name: value for name in _SEARCH if (value := getattr(settings, name, None)) is not None}
    search |= {"max_length": min(context, _USUAL_LENGTH), "past_present_share_buffer": result["fused"]}
    return {"model": model, "search": search}


def write_int8_card(folder: Path, result: Json, tokenizer: Any, runner: Json | None) -> None:
    """Write the card. `runner` is the config for onnxruntime-genai, if that can open the folder."""
    kind = "signed and symmetric" if result["symmetric"] else "unsigned, with zero points"
    others = "CUDA's attention takes neither its float32 nor its mask" if result["fused"] else "no other was tried"
    signed = f"On an x86 without VNNI it refuses to run until `{EXACT_SUMS}` is 1 in its session options.\n"
    graph = f"""\
It needs no ghostprefix, and the source's licence applies. It runs on ONNX Runtime's CPU provider: {others}.

The weights are 8 bits, and so are the {_ROUNDED[result["activations"]]}. Their ranges are
static, and their bytes are {kind}. Norms, attention's scores, the cache and the logits are float32.

`model.onnx` takes `input_ids`, `attention_mask` (over the past too), `position_ids`, and `{PAST}.N.key` and
`.value`, of length 0 at first. It returns `logits`, and `{PRESENT}.N.key` and `.value`.
{signed if result["may_saturate"] else ""}"""
    usage = [*(_programs(tokenizer, runner["model"]["context_length"]) if runner else ()), graph.strip()]
    results = cards.verbatim("\n".join([summary(result), *result["warnings"]]))
    sections = {"Source": cards.verbatim(result["model"]), "Use": "\n\n".join(usage), "Results": results}
    cards.write_card(folder, "An int8 model for ONNX Runtime", sections, library_name="onnx")


def _programs(tokenizer: Any, context: int) -> list[str]:
    def block(program: str, new_tokens: int, indent: str = "", **more: str) -> str:
        lines = _CONTINUING.format(new_tokens=new_tokens, context=context, chunk=CHUNK).splitlines(keepends=True)
        return f"```python\n{_OPENING}{program.format(continuing=''.join(indent + x for x in lines), **more)}```"

    parts = ["In this folder, after `pip install onnxruntime-genai transformers jinja2`:", block(_PROMPT, 64)]
    start = _missing_from_a_chat(tokenizer)
    if start is not None:
        parts += ["A chat of two turns:", block(_CHAT, 128, "    ", start=f"{start} + " if start else "")]
    return [*parts, _WHY]


def _missing_from_a_chat(tokenizer: Any) -> list[int] | None:
    """Return the BOS if the chat template leaves it out, as `finetune` adds it. None if there is no chat to show."""
    try:
        text = render_chat(tokenizer, [{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    except InputError:
        return None
    return Encoder(tokenizer).started(text)[: -len(tokenizer.encode(text, add_special_tokens=False))]
