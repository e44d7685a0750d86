"""Reads the algorithm from Megatron's config, and refuses what cannot work."""

from __future__ import annotations

import math
from typing import Any

from npu_adapter.errors import UnsupportedError

# Megatron's names for them.
ULYSSES, RING, BOTH = "a2a", "p2p", "a2a+p2p"
_MINDSPEED = {"ulysses_cp_algo": ULYSSES, "megatron_cp_algo": RING}


def check_config(config: Any) -> None:
    """Check every layer's choice, so that all pipeline stages refuse alike."""
    # These variants bring their own attention, and their own rules.
    own_attention = getattr(config, "experimental_attention_variant", None) in (
        "dsa",
        "dsv4_hybrid",
    )
    if config.context_parallel_size == 1 or own_attention:
        return
    if (layout := getattr(config, "attention_cp_layout", "zigzag")) != "zigzag":
        raise UnsupportedError(
            f"attention_cp_layout={layout!r} is not available on an NPU. Use 'zigzag'."
        )
    types = config.cp_comm_type
    for requested in types if isinstance(types, list) else [types]:
        choose(config, requested, config.context_parallel_size)


def choose(config: Any, requested: str | None, ranks: int) -> str:
    """Return the algorithm for a layer whose ``cp_comm_type`` is `requested`."""
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    algorithm = _with_mindspeed_flag(config, requested) or (RING if heads % ranks else ULYSSES)
    if algorithm not in (ULYSSES, RING, BOTH):
        raise UnsupportedError(
            f"cp_comm_type={algorithm!r} is not available on an NPU. Use {ULYSSES!r} (Ulysses), "
            f"{RING!r} (ring) or {BOTH!r}, or leave it unset."
        )
    sharing_heads = {ULYSSES: ranks, RING: 1}.get(algorithm) or _inner_size(config, ranks)
    if heads % sharing_heads:
        raise UnsupportedError(
            f"Ulysses attention cannot share {heads} heads ({config.num_attention_heads} heads "
            f"over tensor parallel size {config.tensor_model_parallel_size}) among "
            f"{sharing_heads} context-parallel ranks. Use a size that divides {heads}, or ring "
            f"attention (cp_comm_type={RING!r})."
        )
    return algorithm


def _with_mindspeed_flag(config: Any, requested: str | None) -> str | None:
    name = getattr(config, "context_parallel_algo", None)
    if name is None:
        return requested
    if name not in _MINDSPEED:
        raise UnsupportedError(
            f"--context-parallel-algo {name} is not available. Use {' or '.join(_MINDSPEED)}, or "
            f"combine the two with --cp-comm-type {BOTH} --hierarchical-context-parallel-sizes."
        )
    if requested not in (None, _MINDSPEED[name]):
        raise UnsupportedError(
            f"--context-parallel-algo {name} means cp_comm_type={_MINDSPEED[name]!r}, but "
            f"cp_comm_type is {requested!r}. Give only one of the two."
        )
    return _MINDSPEED[name]


def _inner_size(config: Any, ranks: int) -> int:
    sizes = config.hierarchical_context_parallel_sizes
    if not sizes or len(sizes) != 2 or sizes[0] * sizes[1] != ranks:
        raise UnsupportedError(
            f"cp_comm_type={BOTH!r} needs hierarchical_context_parallel_sizes=[Ulysses size, ring "
            f"size] with the product {ranks}, not {sizes}."
        )
    return sizes[0]


def check_arguments(args: Any) -> None:
    """Check what only ``megatron.training`` knows, before any rank has joined a group."""
    ranks = args.context_parallel_size
    if ranks == 1:
        return
    tensor = args.tensor_model_parallel_size if args.sequence_parallel else 1
    multiple = ranks * math.lcm(2, tensor)
    if args.seq_length is not None and args.seq_length % multiple:
        further = f", and sequence parallelism each rank's part in {tensor}" if tensor > 1 else ""
        raise UnsupportedError(
            f"--seq-length {args.seq_length} cannot be split: context parallelism over {ranks} "
            f"ranks cuts it in {2 * ranks}{further}. Use a multiple of {multiple}."
        )
    if getattr(args, "dataloader_inter_document_masking", False) and not args.sft:
        raise UnsupportedError(
            "--dataloader-inter-document-masking cuts whole samples for context parallelism, "
            "while attention and RoPE expect each document to be cut. Use --reset-attention-mask "
            "or --sft, or set --context-parallel-size 1."
        )
