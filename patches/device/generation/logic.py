"""Top-p on the AI Core, and torch forms of the Triton kernels that choose tokens.

None launches once for each request.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npu_adapter.patching import Original


def scatter_flags_as_bytes(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Top-p scatters a flag for each word. CANN does that on the AI CPU for bool, not for uint8."""
    with _FlagsAsBytes():
        return original(*args, **kwargs)


class _FlagsAsBytes(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.scatter and len(args) == 4 and args[0].dtype == torch.bool:
            flags, dim, index, source = args
            source = source.view(torch.uint8) if isinstance(source, Tensor) else source
            return flags.view(torch.uint8).scatter(dim, index, source).view(torch.bool)
        return func(*args, **(kwargs or {}))


def verify_speculative_tokens(
    input_tokens: Tensor,
    output_tokens: Tensor,
    num_decode_requests: int,
    num_prefill_requests: int,
    num_speculative_tokens: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each request's last accepted index, the mask of accepted tokens, and the tokens.

    A draft is accepted if it, and each one before it, is what the model chose at that place.
    """
    tokens, width = input_tokens.flatten(), num_speculative_tokens + 1
    end = num_decode_requests * width
    drafted, chosen = (x[:end].view(-1, width) for x in (tokens, output_tokens))
    agreed = (drafted[:, 1:] != chosen[:, :-1]).cumsum(1, dtype=torch.int32) == 0
    accepted = torch.zeros_like(tokens, dtype=torch.bool)
    accepted[: end + num_prefill_requests] = True
    accepted[:end].view(-1, width)[:, 1:] = agreed
    decoding = torch.arange(0, end, width, device=tokens.device) + agreed.sum(1)
    prompts = torch.arange(end, end + num_prefill_requests, device=tokens.device)
    return torch.cat([decoding, prompts]), accepted, tokens


def prepare_next_forward_pass(
    num_decode_requests: int,
    output_tokens: Tensor,
    required_logit_indices: Tensor,
    last_one_indices: Tensor,
    accepted_tokens_mask: Tensor,
    input_tokens: Tensor,
    sampled_tokens_buf: Tensor,
    last_accepted_seq_buf: Tensor,
    accepted_tokens_per_request: Tensor,
    accepted_token_counts: Tensor,
    num_speculative_tokens: int,
) -> None:
    """Write each request's next token, and the drafts that it accepted, padded with -1."""
    active, decoding, width = len(last_one_indices), num_decode_requests, num_speculative_tokens + 1
    sampled_tokens_buf[:active] = output_tokens.index_select(0, last_one_indices)
    last_accepted_seq_buf[:active] = required_logit_indices.index_select(0, last_one_indices)
    drafts, accepted = (
        x[: decoding * width].view(-1, width)[:, 1:] for x in (input_tokens, accepted_tokens_mask)
    )
    accepted_tokens_per_request[:decoding, : width - 1] = drafts.where(accepted, -1)
    accepted_token_counts[:decoding] = accepted.sum(1)
    accepted_tokens_per_request[decoding:active] = -1
    accepted_token_counts[decoding:active] = 0


def mamba_state_selective_copy(
    intermediate_states: Tensor,
    current_states: Tensor,
    prefill_status: Tensor,
    state_idx: Tensor,
    accepted_counts: Tensor,
    num_layers: int,
) -> None:
    """Put each decoding request's state back to where it was after its last accepted token."""
    rows = torch.nonzero(prefill_status != 1).flatten()
    slots, steps = (x.index_select(0, rows).long() for x in (state_idx, accepted_counts))
    kept = intermediate_states[:num_layers, slots, steps]
    current_states[:num_layers, slots] = kept.to(current_states.dtype)


def fill_request_seed_noise(
    noise: Tensor, seeds: Sequence[int | None], positions: Sequence[int] | None = None
) -> None:
    """Give each row that has a seed exponential noise, which only that and its position decide.

    It is drawn on the host: the device would need a generator and a launch for each row.
    """
    import numpy

    rows = [row for row, seed in enumerate(seeds) if seed is not None]
    drawn = numpy.empty((len(rows), noise.shape[1]), dtype=numpy.float32)
    for target, row in zip(drawn, rows, strict=True):
        bits = numpy.random.Philox(
            key=seeds[row], counter=[0, positions[row] if positions else 0, 0, 0]
        )
        numpy.random.Generator(bits).standard_exponential(out=target, dtype=numpy.float32)
    values = torch.from_numpy(drawn).clamp_(min=torch.finfo(torch.float32).tiny).to(noise)
    noise.index_copy_(0, torch.tensor(rows, dtype=torch.long, device=noise.device), values)
