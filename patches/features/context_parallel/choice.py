"""Reads the algorithm from Megatron's config, and refuses what cannot work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Original, swapped

# Megatron's names for them.
ULYSSES, RING, BOTH = "a2a", "p2p", "a2a+p2p"
_MINDSPEED = {"ulysses_cp_algo": ULYSSES, "megatron_cp_algo": RING}


def spans_ranks(settings: Any) -> bool:
    # These variants bring their own attention, and their own rules.
    variant = getattr(settings, "experimental_attention_variant", None)
    return settings.context_parallel_size > 1 and variant not in ("dsa", "dsv4_hybrid")


def check_config(config: Any) -> None:
    """Check every layer's choice, so that all pipeline stages refuse alike."""
    if not spans_ranks(config):
        return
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


def without_default_algorithm(original: Original, parser: Any) -> Any:
    parser = original(parser)
    parser.set_defaults(cp_comm_type=[None])  # Upstream's ["p2p"] would look like a choice.
    return parser


def init_layer(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    """Upstream indexes a list of types by the layer's number, which starts at 1."""
    types = config.cp_comm_type
    with swapped(config, cp_comm_type=types[:1] + types if isinstance(types, list) else types):
        original(self, config, *args, **kwargs)
