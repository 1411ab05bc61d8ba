"""The config with which onnxruntime-genai opens the folder."""

from typing import Any

from ...ghost import context_of
from ...models.engine import EXACT_SUMS, MODEL_FILE, PAST, PRESENT, exact_sums_setting
from ...models.engine_model import rotary_switch
from ...wrapping.generation import end_tokens

FILE = "genai_config.json"
_USUAL_LENGTH = 2048  # it allocates the cache for `max_length` at once, which for a whole context may be gigabytes
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def config_for(config: Any, settings: Any, shapes: dict[str, Any], result: dict[str, Any]) -> dict[str, Any] | None:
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
