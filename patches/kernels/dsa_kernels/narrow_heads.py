"""The loss over all keys has a kernel only for heads as they are before MLA's absorption, which are
also a third as wide. So the query's projection is kept until that loss has been taken."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_adapter import torch_compat
from npu_adapter.ops.dsa_kernels import Teacher
from npu_adapter.patches.kernels.dsa_kernels.layout import by_token
from npu_adapter.patching import Original

# By the absorbed query's storage, since recomputation hands attention a detached alias.
_kept: WeakIdKeyDictionary = WeakIdKeyDictionary()


def keep_query(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    config = self.config
    has_loss = self.training and torch.is_grad_enabled() and config.dsa_indexer_loss_coeff
    has_indexer = getattr(self.core_attention, "indexer", None) is not None
    if not (has_loss and has_indexer) or config.dsa_indexer_use_sparse_loss:
        return original(self, *args, **kwargs)
    linear = self.linear_q_proj if config.q_lora_rank is None else self.linear_q_up_proj
    outputs: list[Tensor] = []
    # As the last hook, it sees what the user's have made of the output.
    with linear.register_forward_hook(lambda _, __, output: outputs.append(output[0].detach())):
        query, *_ = results = original(self, *args, **kwargs)
    if len(outputs) == 1:
        _kept[query.untyped_storage()] = self, outputs[0], _state(query)
    return results


def narrowed(teacher: Teacher, query: Tensor) -> Teacher:
    """`query` is the absorbed one, ``[s, b, n, d]``. If anyone has changed it, it stays."""
    attention, projected, state = _kept.pop(query.untyped_storage(), (None, None, None))
    if state != _state(query):
        return teacher
    up = attention._get_kv_up_weights()[0].detach()
    own = projected.view(*query.shape[:-1], -1)[..., : up.shape[1]]
    joined = torch.cat([own, query.detach()[..., up.shape[2] :]], -1)
    return teacher._replace(query=by_token(joined), up=up.to(query.dtype))


def _state(query: Tensor) -> tuple[int, int, bool]:
    return torch_compat.version_counter(query), query.numel(), query.is_contiguous()
