"""A CPU stand-in for flash attention's two kernels, under transformers' own flash code.

Like the real ones, they align the causal mask and the window at the last key, and trust the stated maxima.
"""

import copy
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import modeling_flash_attention_utils as utils


def _attend(q, k, v, softmax_scale, causal, window_size, softcap):
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    queries, keys = scores.shape[-2:]
    behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    hidden = (causal & (behind < 0)) | ((window_size[0] >= 0) & (behind > window_size[0]))
    return torch.einsum("...hqk,...khd->...qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(), v)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    return _attend(q, k, v, softmax_scale, causal, window_size, softcap).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    with _disable_current_modes():
        for states, bounds, longest in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
            assert bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(states)
            assert bounds.diff().max() <= longest
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    options = (softmax_scale, causal, window_size, softcap)
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], *options) for (a, b), (c, d) in spans]).contiguous()


class HostSyncs(TorchDispatchMode):
    """Counts the operations for which the host would wait on a GPU, outside the kernels."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__.partition(".")[0] in ("_local_scalar_dense", "nonzero", "equal", "masked_select")
        return func(*args, **kwargs or {})


def syncs_a_layer(model, **inputs):
    def syncs(layers):
        model.config.num_hidden_layers = layers
        with torch.no_grad(), HostSyncs() as counter:
            model(**inputs, use_cache=False)
        return counter.count

    layers = model.config.num_hidden_layers
    return -syncs(layers - 1) + syncs(layers)


def install(monkeypatch):
    paged = [None] if hasattr(utils, "_flash_with_kvcache_fn") else []
    functions = (flash_attn_func, flash_attn_varlen_func, *paged, utils._pad_input, utils._unpad_input)
    process = utils._lazy_define_process_function(flash_attn_varlen_func)
    loaded = functions, (process, dict) if hasattr(utils, "_process_with_kvcache_kwargs_fn") else process
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda *_, **__: loaded)


def on_backend(model, backend="flash_attention_2"):
    model = copy.deepcopy(model)
    model.config._attn_implementation = backend  # which reaches its parts too
    return model
