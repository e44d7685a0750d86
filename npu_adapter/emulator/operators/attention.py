"""``npu_fusion_attention``, its ``_v3`` form, their backwards, and torch's SDPA on top of them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators import attention_kernel as kernel
from npu_adapter.emulator.operators.definition import (
    FLOATS,
    HOST_ARGUMENTS,
    Gradient,
    decompose,
    define,
    require,
    reserve_random,
    stays_on_host,
)
from npu_adapter.emulator.operators.strides import count_hidden_copies

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0"
)
_LISTS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_LISTS_V3 = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODES = (
    'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", '
    "Tensor? sink=None"
)
_FORWARD = (
    "Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    f"{_MASKS}, float scale=1., {_BAND}"
)
_BACKWARD = (
    "Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
    f"{_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    f"Tensor? attention_in=None, float scale_value=1., {_BAND}"
)
_SHARED = (
    "pse padding_mask atten_mask keep_prob pre_tockens next_tockens inner_precise prefix "
    "actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync softmax_layout sink"
)
_SAVES = (
    "query key value pse padding_mask atten_mask sink actual_seq_qlen actual_seq_kvlen "
    "result0 result1 result2 result3 result4 result5"
)


def _by_name(name: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        names = (
            argument.name for argument in getattr(torch.ops.npu, name).default._schema.arguments
        )
        call = SimpleNamespace(**dict(zip(names, args, strict=False)), **kwargs)
        for lengths in ("actual_seq_qlen", "actual_seq_kvlen"):
            if isinstance(getattr(call, lengths), Tensor):
                setattr(call, lengths, getattr(call, lengths).tolist())
        return function(call)

    return run


def _forward(call: Any) -> tuple[Any, ...]:
    problem = kernel.Problem(call, call.scale)
    count_hidden_copies(call.query, call.key, call.value)
    if getattr(call, "dropout_mask", None) is not None:
        seed, offset = call.seed, call.offset  # Backward draws the mask again from these.
    else:
        seed, offset = reserve_random() if call.keep_prob < 1 else (0, 0)
    results = kernel.forward(problem, seed, offset)
    return *results, call.query.new_empty(0), seed, offset, problem.numels


def _forward_v3(call: Any) -> tuple[Any, ...]:
    *results, seed, offset, _ = _forward(call)
    return *results, *(stays_on_host(torch.tensor([n], device="cpu")) for n in (seed, offset))


def empty_output(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query.new_empty(*query.shape[:-1], query.shape[-1] * value.shape[-1] // key.shape[-1])


def _forward_shapes(call: Any) -> tuple[Any, ...]:
    kernel.Problem(call, call.scale, has_values=False)
    query, layout = call.query, call.input_layout.upper()
    output = empty_output(query, call.key, call.value)
    if layout == "TND":
        rows = query.shape[:2]
    else:
        rows = query.shape[layout.index("B")], call.head_num, query.shape[layout.index("S")]
    highest, total = (query.new_empty(*rows, 8, dtype=torch.float32) for _ in range(2))
    return output, highest, total, query.new_empty(0), 0, 0, 0


def _forward_shapes_v3(call: Any) -> tuple[Any, ...]:
    counters = (torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(2))
    return *_forward_shapes(call)[:4], *counters


def _backward(call: Any) -> tuple[Tensor, ...]:
    problem = kernel.Problem(call, call.scale_value)
    count_hidden_copies(call.query, call.key, call.value, call.dy)
    require(
        call.keep_prob == 1 or getattr(call, "numels", problem.numels) == problem.numels,
        "numels must be the forward's, or the dropout mask is rebuilt at the wrong size",
    )
    seed, offset = (0 if number is None else int(number) for number in (call.seed, call.offset))
    return kernel.backward(problem, seed, offset)


def _backward_shapes(call: Any) -> tuple[Tensor | None, ...]:
    """Like the real shape kernel, this has no gradient for pse."""
    kernel.Problem(call, call.scale_value, has_values=False).check_backward()
    sink = call.query.new_empty(0, dtype=torch.float32) if call.sink is None else call.sink
    dq, dk, dv, dsink = (t.new_empty(t.shape) for t in (call.query, call.key, call.value, sink))
    return dq, dk, dv, None, dsink


def _gradient(backward: str) -> Gradient:
    def formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
        grads = getattr(torch.ops.npu, backward)(
            *(saved.query, saved.key, saved.value, dy, saved.head_num, saved.input_layout),
            attention_in=saved.result0,
            softmax_max=saved.result1,
            softmax_sum=saved.result2,
            softmax_in=saved.result3,
            scale_value=saved.scale,
            seed=saved.result4,
            offset=saved.result5,
            **({"numels": saved.result6} if hasattr(saved, "result6") else {}),
            **{name: getattr(saved, name) for name in _SHARED.split()},
        )
        return dict(zip(("query", "key", "value", "pse", "sink"), grads, strict=True))

    return Gradient(formula, saves=_SAVES.split())


def _flops(call: Any) -> float:
    """The two products of the forward pass, without the blocks that a causal mask hides."""
    if ends := call.actual_seq_qlen:
        spans = zip(pairwise((0, *ends)), pairwise((0, *call.actual_seq_kvlen)), strict=True)
        keys_seen = sum((q[1] - q[0]) * (k[1] - k[0]) for q, k in spans) / ends[-1]
    else:
        keys_seen = call.key.shape[call.input_layout.index("S")]
    if call.sparse_mode in (2, 3, 4):
        keys_seen = min(keys_seen / 2, call.pre_tockens)
    return 2 * call.query.numel() * keys_seen * (1 + call.value.numel() / call.key.numel())


def _define(
    name: str, signature: str, run: Any, shapes: Any, gradient: Gradient | None = None
) -> None:
    define(
        name + signature,
        _by_name(name, run),
        shapes=_by_name(name, shapes),
        gradient=gradient,
        # A backward pass has five products.
        flops=lambda call: _by_name(name, _flops)(**vars(call)) * (1 if gradient else 2.5),
    )
    if name.endswith("_v3"):
        _register_fake(getattr(torch.ops.npu, name).default, shapes)


def _register_fake(op: Any, shapes: Any) -> None:
    """As on the wheel: under torch.compile a plain meta kernel may not meet CPU tensors."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}

    def fake(*args: Any, **kwargs: Any) -> Any:
        return shapes(
            SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        )

    torch.library.register_fake(op, fake, allow_override=True)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    require(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
    require(
        mask is None or mask.dtype in (torch.bool, query.dtype),
        "Expected attn_mask dtype to be bool or to match query dtype",
    )
    if not _sdpa_is_fused(query, key, value, mask):
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    require(mask is None or not is_causal, "The attn_mask should be none when is_causal is true")
    hidden = None
    if is_causal:
        hidden = query.new_ones(2048, 2048, dtype=torch.bool).triu(1)
    elif mask is not None:
        hidden = ~mask.expand(*query.shape[:3], key.shape[2])
    return torch.ops.npu.npu_fusion_attention_v3(
        *(query, key, value, query.shape[1], "BNSD"),
        atten_mask=hidden,
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        keep_prob=1 - dropout_p,
        next_tockens=0 if is_causal else 2**31 - 1,
        inner_precise=2 if mask is not None and query.shape[2] > 1 else 0,
        sparse_mode=2 if is_causal else 0,
    )[0]


def _sdpa_is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    operands = (query, key, value)
    return (
        query.dtype in FLOATS
        and not (query.dtype == torch.float32 and any(t.shape[-1] % 4 for t in operands))
        and (mask is None or mask.dtype == torch.bool)
        and all(t.dim() == 4 for t in operands)
        and key.shape[1] <= query.shape[1] <= 2048
        and query.shape[1] % key.shape[1] == 0
        and query.shape[3] <= 512
    )


_FIVE = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_define(
    "npu_fusion_attention",
    f"({_FORWARD}, {_LISTS}, {_MODES}, Tensor? dropout_mask=None, int seed=0, int offset=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    _forward,
    _forward_shapes,
    _gradient("npu_fusion_attention_grad"),
)
_define(
    "npu_fusion_attention_grad",
    f"({_BACKWARD}, int seed=0, int offset=0, int numels=0, {_LISTS}, {_MODES}) -> {_FIVE}",
    _backward,
    _backward_shapes,
)
_define(
    "npu_fusion_attention_v3",
    f"({_FORWARD}, {_LISTS_V3}, {_MODES}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward_v3,
    _forward_shapes_v3,
    _gradient("npu_fusion_attention_grad_v3"),
)
_define(
    "npu_fusion_attention_grad_v3",
    f"({_BACKWARD}, Tensor? seed=None, Tensor? offset=None, {_LISTS_V3}, {_MODES}) -> {_FIVE}",
    _backward,
    _backward_shapes,
)
for _name in ("npu::npu_fusion_attention_v3", "npu::npu_fusion_attention_grad_v3"):
    HOST_ARGUMENTS[_name] = ("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset")
decompose("scaled_dot_product_attention", _sdpa)
