"""Attention, through transformers' `AttentionInterface`. Importing this registers it.

It is registered as "sdpa", and passes every unpatched layer on to the function that had that name. A name of
its own would change more than the kernel: some models compare the name with "sdpa" to decide on their masks,
and models that share a config would share the patch.
"""

from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernelpick.ops import attention
from kernelpick.patching.calls import leave, why_no_product

_DROPOUT = "dropout, in training"
_LARGEST_HEAD = 256
# Models pass these on to every implementation. SDPA's takes no notice of them, or finds them in the mask.
_IGNORED = frozenset(
    {"position_ids", "cache_position", "sliding_window", "use_cache", "return_dict", "num_items_in_batch"}
    | {"output_hidden_states", "output_router_logits", "labels", "shift_labels", "logits_to_keep"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "token_type_ids"}
)
_previous = AttentionInterface()["sdpa"]


class Mark:
    """What a patched layer holds. Unpickling it imports this module."""


def patch(module: Any) -> tuple[bool, str | None]:
    """Whether any of its calls will be taken, and why some or all will not."""
    # Settings only tell the report what to expect. Each call's own arguments decide.
    settings = [name for name, value in vars(module).items() if type(value) in (int, float) and value]
    if any("softcap" in name for name in settings):
        return False, "attention with a soft cap"
    config = getattr(module, "config", None)
    if (name := getattr(config, "_attn_implementation", "sdpa")) != "sdpa":
        return False, f'"{name}" attention, since only "sdpa" is taken'
    if _previous is not sdpa_attention_forward or AttentionInterface()["sdpa"] is not _attend:
        return False, 'an "sdpa" that another package has registered'
    module._kernelpick_attention = Mark()
    return True, _DROPOUT if any("dropout" in name for name in settings) else None


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(module, "_kernelpick_attention", None) is not None:
        found = _with_ops(module, *args, **kwargs)
        if not isinstance(found, str):
            return found, None
        leave(module, "attention", found)
    return _previous(module, *args, **kwargs)


def _with_ops(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> torch.Tensor | str:
    """The result, or why there is none."""
    for name, given in others.items():
        if name not in _IGNORED and given is not None and given is not False:
            return f"the argument {name}"
    if dropout:
        return _DROPOUT
    if position_bias is not None:
        return "a position bias"
    if isinstance(scaling, torch.Tensor):
        return "a scale that is a tensor"
    if attention_mask is not None and attention_mask.requires_grad and torch.is_grad_enabled():
        return "a mask that needs a gradient"
    queries, keys = query.shape, key.shape
    if not (len(queries) == len(keys) == 4 and keys == value.shape and queries[0] == keys[0]):
        return "queries, keys and values whose batches or head sizes differ"
    if queries[3] > _LARGEST_HEAD or queries[1] % keys[1]:
        return f"heads of over {_LARGEST_HEAD}, or in unequal groups"
    if reason := why_no_product(query, key, value, attention_mask):
        return reason
    causal = False  # a mask holds the causal part too, and a lone query sees the whole cache
    if attention_mask is None and queries[2] > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    return (
        attention(query, key, value, causal, scaling, attn_mask=attention_mask).transpose(1, 2).contiguous()
    )


AttentionInterface.register("sdpa", _attend)
