"""The casts that ``torch.autocast("npu")`` applies. torch_npu's lists are CUDA's, nearly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_adapter.emulator.native import runtime

_LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp norm.Scalar norm.ScalarOpt_dim
"""
_FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_libraries: list[torch.library.Library] = []

_Rule = Callable[[Any, tuple, dict], Any]


def install() -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((everything, aten))
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    rules: list[tuple[str, _Rule]] = [
        (_LOWER_PRECISION, _in_lower_precision),
        (_FLOAT32, _in_float32),
        (_FLOAT32_RESULT, _with_float32_result),
        (_WIDEST, _in_widest),
        ("binary_cross_entropy", _refused),
    ]
    for names, rule in rules:
        for name in names.split():
            aten.impl(name, _kernel(name, rule), _KEY)


def _kernel(name: str, rule: _Rule) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            return rule(op, args, kwargs)

    return kernel


def _call_in(dtype: torch.dtype, op: Any, args: tuple, kwargs: dict) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: runtime.autocast(t, dtype), (args, kwargs))
    return op(*args, **kwargs)


def _in_lower_precision(op: Any, args: tuple, kwargs: dict) -> Any:
    return _call_in(torch.get_autocast_dtype("npu"), op, args, kwargs)


def _in_float32(op: Any, args: tuple, kwargs: dict) -> Any:
    return _call_in(torch.float32, op, args, kwargs)


def _in_widest(op: Any, args: tuple, kwargs: dict) -> Any:
    wide = any(_eligible(leaf) and leaf.dtype == torch.float32 for leaf in tree_leaves(args))
    return (_in_float32 if wide else _in_lower_precision)(op, args, kwargs)


def _with_float32_result(op: Any, args: tuple, kwargs: dict) -> Any:
    chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _eligible(args[0]) and not chosen:
        kwargs = {**kwargs, "dtype": torch.float32}
    return op(*args, **kwargs)


def _refused(op: Any, args: tuple, kwargs: dict) -> Any:
    raise RuntimeError(f"{op} is unsafe to autocast. Use binary_cross_entropy_with_logits.")


def _eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.device.type != "npu":
        return False
    return value.is_floating_point() and value.dtype != torch.float64
