"""Other ways to get softmax_1, as transformers attention functions."""

from importlib.util import find_spec

import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, sdpa_mask

from ghostprefix import softmax_one


def _repeated(query, *states):
    return (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in states)


def eager(module, query, key, value, attention_mask, scaling, **_):
    key, value = _repeated(query, key, value)
    scores = query @ key.mT * scaling
    weights = softmax_one(scores if attention_mask is None else scores + attention_mask, -1)
    return (weights @ value).transpose(1, 2), None


def zero_key(module, query, key, value, attention_mask, scaling, **_):
    key, value = (F.pad(x, (0, 0, 1, 0)) for x in (key, value))
    mask = None if attention_mask is None else F.pad(attention_mask, (1, 0))
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


def softmax_n_package(module, query, key, value, attention_mask, scaling, **_):
    from flash_attention_softmax_n import flash_attention_n

    key, value = _repeated(query, key, value)
    options = {"attn_mask": attention_mask, "is_causal": attention_mask is None and query.shape[2] > 1}
    return flash_attention_n(query, key, value, softmax_n_param=1, scale=scaling, **options).transpose(1, 2), None


def transformers_sinks(module, query, key, value, attention_mask, scaling, **_):
    """What a model with learned sinks runs on a CPU: transformers has none for SDPA."""
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    module.sinks = query.new_zeros(query.shape[1], requires_grad=module.training)
    return eager_attention_forward(module, query, key, value, attention_mask, scaling)


def register():
    """Returns each baseline's label and its `attn_implementation`."""
    baselines = {"zero key, dense mask": (zero_key, eager_mask), "eager softmax_1": (eager, eager_mask)}
    baselines["transformers' sinks"] = (transformers_sinks, eager_mask)
    if find_spec("flash_attention_softmax_n"):
        baselines["flash-attention-softmax-n"] = (softmax_n_package, sdpa_mask)
    for function, mask in baselines.values():
        AttentionInterface.register(f"baseline_{function.__name__}", function)
        AttentionMaskInterface.register(f"baseline_{function.__name__}", mask)
    return {label: f"baseline_{function.__name__}" for label, (function, _) in baselines.items()}
