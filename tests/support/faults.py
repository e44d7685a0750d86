"""Faults to plant in the emulator's operators, each with the call that meets it."""

import contextlib
import functools
from unittest import mock

import torch


def result_changed(change, index=None):
    """A fault that alters one result in place. `index` is None for an operator with one."""

    def fault(kernel, *args, **kwargs):
        results = kernel(*args, **kwargs)
        change(results if index is None else results[index])
        return results

    return fault


def scaled(index=None):
    return result_changed(lambda x: x.mul_(1.05), index)


def last_row_dropped(index=None):
    return result_changed(lambda x: x[-1].zero_(), index)


def last_column_dropped(index=None):
    return result_changed(lambda x: x[..., -1].zero_(), index)


def stale(index=None):
    """What other memory held."""
    return result_changed(lambda x: x.copy_(x.flip(0).float().cos()), index)


def called_with(change=lambda *args: args, **keywords):
    return lambda kernel, *args, **kwargs: kernel(*change(*args), **kwargs | keywords)


def stride_cut_to_16_bits(x, *others):
    return x.as_strided(x.shape, (x.stride(0) % 2**16, 1)).contiguous(), *others


def idle_expert_unzeroed(kernel, x, weights, **options):
    results = kernel(x, weights, **options)
    if options["group_type"] == 2:
        results[0][1] = 0.01
    return results


def total_overwritten(kernel, total, *others):
    return kernel(total.zero_(), *others)


def moments_forgotten(kernel, weights, grads, means, *others, **options):
    return kernel(weights, grads, [mean.zero_() for mean in means], *others, **options)


def last_tensor_skipped(kernel, *lists, **options):
    """Only in a list of several."""
    shorter = (x[:-1] if isinstance(x, list) and len(x) > 1 else x for x in lists)
    return kernel(*shorter, **options)


def tails_skipped(kernel, *lists, **options):
    def aligned(x):
        return x[: len(x) // 8 * 8] if x.is_floating_point() else x

    return kernel(*([*map(aligned, x)] if isinstance(x, list) else x for x in lists), **options)


def other_dropout_mask(kernel, *args, **options):
    return kernel(*args, **options | {"offset": options["offset"] + 4})


def blocks_in_order(kernel, *args, **options):
    table = options["block_table"]
    return kernel(*args, **options | {"block_table": table.float().sort(1)[0].int()})


def unwritten_block_read(kernel, *args, **options):
    return kernel(*args, **options | {"block_table": torch.full_like(options["block_table"], 9)})


def keys_lost_in_long_calls(kernel, query, *others, **options):
    results = kernel(query, *others, **options)
    results[1].mul_(len(query) <= 8)
    return results


def mask_ignored(x, *others):
    return x, *(torch.zeros_like(m) if getattr(m, "dtype", 0) == torch.bool else m for m in others)


ATTENTION, ADD, PAGED = (
    "npu_fusion_attention",
    "npu_grouped_matmul_add_",
    "npu_fused_infer_attention_score",
)
BY_MAP, SOFTMAX = "npu_moe_token_permute_with_routing_map", "npu_scaled_masked_softmax"
MERGE = "npu_ring_attention_update"
WEIGHTS, LOSS = "npu_moe_token_unpermute_grad", "npu_fused_cross_entropy_loss_with_max_sum"
INDEXER, SPARSE = "npu_lightning_indexer", "npu_sparse_flash_attention"
SPARSE_LOSS, DENSE_LOSS = (f"npu_{k}_lightning_indexer_grad_kl_loss" for k in ("sparse", "dense"))
#: By operator and description: the call that meets the fault, and the fault.
FAULTS = {
    ("npu_rms_norm", "5%"): ("norm", scaled(0)),
    ("npu_rms_norm", "rstd of 5%"): ("norm", scaled(1)),
    ("npu_rms_norm", "last row"): ("norm", last_row_dropped(0)),
    ("npu_rms_norm_backward", "last column"): ("norm", last_column_dropped(0)),
    ("npu_rms_norm_backward", "5% for gamma"): ("norm", scaled(1)),
    ("npu_gelu", "tanh form"): ("gelu", called_with(approximate="tanh")),
    ("npu_gelu", "last row"): ("tanh", last_row_dropped()),
    ("npu_gelu_backward", "5%"): ("gelu", scaled()),
    ("npu_swiglu", "stride"): ("wide swiglu", called_with(stride_cut_to_16_bits)),
    ("npu_swiglu", "NaN"): ("swiglu", result_changed(lambda x: x[0].fill_(torch.nan))),
    ("npu_swiglu_backward", "stale"): ("swiglu", stale()),
    (WEIGHTS, "last row"): ("routing weights", last_row_dropped(0)),
    (WEIGHTS, "5% for the weights"): ("routing weights", scaled(1)),
    (LOSS, "last column"): ("loss", last_column_dropped(1)),
    (LOSS, "5%"): ("loss", scaled(1)),
    ("npu_rotary_mul", "halves"): ("interleaved", called_with(lambda *a: (*a[:3], "half"))),
    ("npu_rotary_mul_backward", "5%"): ("rope", scaled(0)),
    (SOFTMAX, "mask"): ("softmax", called_with(mask_ignored)),
    (f"{SOFTMAX}_backward", "5%"): ("softmax", scaled()),
    (ATTENTION, "5%"): ("both ways", scaled(0)),
    (ATTENTION, "scale of 5%"): ("attention", called_with(scale=0.2625)),
    (ATTENTION, "causality"): ("attention", called_with(atten_mask=None)),
    (ATTENTION, "mask"): ("mask", called_with(atten_mask=None)),
    (ATTENTION, "window"): ("window", called_with(pre_tockens=8)),
    (ATTENTION, "bias"): ("bias", called_with(pse=None)),
    (ATTENTION, "sink"): ("sink", called_with(sink=None)),
    (ATTENTION, "sums of 5%"): ("logits", scaled(2)),
    (ATTENTION, "one pack"): ("packed", called_with(actual_seq_qlen=[100], actual_seq_kvlen=[100])),
    (ATTENTION, "last row of a block"): ("ring_step", last_row_dropped(0)),
    (ATTENTION, "no dropout"): ("dropout", called_with(keep_prob=1.0)),
    (ATTENTION, "5% with dropout"): ("dropout", scaled(0)),
    (f"{ATTENTION}_grad", "5% for queries"): ("attention", scaled(0)),
    (f"{ATTENTION}_grad", "5% for keys"): ("packed", scaled(1)),
    (f"{ATTENTION}_grad", "last value"): ("ring_step", last_row_dropped(2)),
    (f"{ATTENTION}_grad", "5% for the sink"): ("packed sink", scaled(4)),
    (f"{ATTENTION}_grad", "mask"): ("mask", called_with(atten_mask=None)),
    (MERGE, "5%"): ("merge", scaled(0)),
    (MERGE, "last row"): ("single merge", last_row_dropped(0)),
    (MERGE, "sums of 5%"): ("narrow packed merge", scaled(2)),
    (MERGE, "order of statistics"): ("packed merge", called_with(input_softmax_layout="TND")),
    (PAGED, "5%"): ("paged", scaled(0)),
    (PAGED, "table"): ("paged", blocks_in_order),
    (PAGED, "unwritten block"): ("paged", unwritten_block_read),
    (PAGED, "lse of 5%"): ("paged sink", scaled(1)),
    (INDEXER, "worst keys"): ("selection", called_with(lambda q, k, w: (q, k, -w))),
    (INDEXER, "causality"): ("selection", called_with(sparse_mode=0)),
    (INDEXER, "a key twice"): ("selection", result_changed(lambda x: x[-1].fill_(x[-1, 0, 0]), 0)),
    (SPARSE, "5%"): ("sparse attention", scaled(0)),
    (SPARSE, "sums of 5%"): ("sparse attention", scaled(2)),
    (SPARSE, "last row"): ("sparse attention", last_row_dropped(0)),
    (f"{SPARSE}_grad", "5% for queries"): ("sparse attention", scaled(0)),
    (f"{SPARSE}_grad", "last key"): ("sparse attention", last_row_dropped(1)),
    (f"{SPARSE}_grad", "5% for values"): ("sparse attention", scaled(2)),
    (f"{SPARSE}_grad", "stale RoPE"): ("sparse attention", stale(4)),
    (SPARSE_LOSS, "10% for queries"): ("sparse loss", result_changed(lambda x: x.mul_(1.1), 0)),
    (SPARSE_LOSS, "keys of a long call"): ("sparse loss", keys_lost_in_long_calls),
    (SPARSE_LOSS, "a mean"): ("sparse loss", result_changed(lambda x: x.div_(4), 3)),
    (DENSE_LOSS, "last key"): ("dense loss", last_row_dropped(1)),
    (DENSE_LOSS, "stale weights"): ("dense loss", stale(2)),
    ("npu_dense_lightning_indexer_softmax_lse", "sums of 5%"): ("dense loss", scaled(1)),
    ("npu_grouped_matmul", "5%"): ("experts", scaled(0)),
    ("npu_grouped_matmul", "last column"): ("experts", last_column_dropped(0)),
    ("npu_grouped_matmul", "idle expert"): ("experts", idle_expert_unzeroed),
    (ADD, "overwritten"): ("accumulate", total_overwritten),
    (ADD, "5%"): ("accumulate", called_with(lambda t, dy, *rest: (t, dy * 1.05, *rest))),
    (ADD, "last tokens"): ("onto ones", called_with(lambda *a: (*a[:3], a[3].clamp(max=72)))),
    (BY_MAP, "last row"): ("permute", last_row_dropped(0)),
    (BY_MAP, "stale probabilities"): ("permute", stale(1)),
    (BY_MAP, "index"): ("permute", result_changed(lambda x: x.copy_(x.roll(2)), 2)),
    (f"{BY_MAP}_grad", "5%"): ("permute", scaled(0)),
    (f"{BY_MAP}_grad", "last token"): ("permute", last_row_dropped(1)),
    ("npu_moe_token_permute", "stale"): ("uneven", stale(0)),
    ("npu_moe_token_unpermute", "5%"): ("uneven", scaled()),
    ("_fused_adamw_", "rate of 5%"): (
        "optimizer",
        lambda k, *a, **o: k(*a, **o | {"lr": o["lr"] * 1.05}),
    ),
    ("_fused_adamw_", "no decay"): ("optimizer", called_with(weight_decay=0.0)),
    ("_fused_adamw_", "moments"): ("optimizer", moments_forgotten),
    ("_fused_adamw_", "last tensor"): ("optimizer", last_tensor_skipped),
    ("_foreach_norm", "5%"): ("optimizer", scaled(-1)),
    ("_foreach_mul_", "tails"): ("optimizer", tails_skipped),
    ("_foreach_copy_", "last tensor"): ("optimizer", last_tensor_skipped),
}


@contextlib.contextmanager
def planted(operator, fault):
    """The emulated operator has the fault, and the guard has met no kernel. Yields the alarms."""
    import torch_npu

    from npu_adapter.ops import guard

    owners = [torch_npu, torch.ops.npu] if operator.startswith("npu_") else [torch]
    faulty = functools.partial(fault, getattr(owners[0], operator))
    faulty.default = getattr(faulty.args[0], "default", None)  # The emulator reads its schema.
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(mock.patch.object(owner, operator, faulty))
        stack.enter_context(mock.patch.dict(guard.verdicts, clear=True))
        stack.enter_context(mock.patch.object(guard.peers, "wrong_kinds", set()))
        yield stack.enter_context(mock.patch.object(guard, "alarms", []))
