"""Masks under the TransformerEngine spec, against plain attention with the whole mask."""

import torch

from tests.parity.test_attention import B, S, build, future
from tests.support.gpt import start_megatron
from tests.support.kernels import (
    distance,
    leaf,
    sample,
    with_gradients,
)
from tests.support.rank import device
from tests.support.ranks import on_npu


def masks_of_a_causal_layer():
    """Under the TransformerEngine spec: how each is applied, or that it is refused."""
    from unittest import mock

    import torch_npu

    from tests.support.context_parallel import hidden_pairs

    start_megatron()
    q, k, v = (leaf(sample(S, B, heads, 8)) for heads in (4, 2, 2))
    module, reference, found = build(), build("arbitrary", backend="unfused"), {}
    module.mask_type_decides = True
    left = (torch.arange(S, device=device()) < 3).expand(B, 1, 1, S)
    documents = hidden_pairs([3, 5])[None, None].to(device())
    needless = {
        "tokens to keep, on the left": ~left[:, 0, 0].flip(-1),
        "the past": ~future(S),
        "additive": future(S) * -1e4,
        "too long": future(2 * S),
        "all set": torch.ones_like(future(S)),
        "none set": torch.zeros_like(future(S)),
    }
    for name, mask in {
        **needless,
        "causal": future(S),
        "documents": documents,
        "left padding": left | future(S),
        "right padding": left.flip(-1) | future(S),
        "a hole": future(S) | (torch.arange(S, device=device()) == 1),
        "keys, left padding": left,
        "keys, right padding": left.flip(-1),
        "a prefix": future(S) & ~left,
        "tokens to keep, on the right": ~left[:, 0, 0],
        "keys to keep": torch.cat([left[:1], torch.ones_like(left[1:])]),
        "documents to keep": ~documents,
        "additive documents": documents * -1e4,
    }.items():
        kernel = torch_npu.npu_fusion_attention
        with mock.patch.object(torch_npu, "npu_fusion_attention", wraps=kernel) as call:
            try:
                output = module(q, k, v, mask)
            except ValueError as error:
                found[name] = str(error).partition(",")[0]
                continue
        applied = future(S) if name in needless else mask | future(S)
        real = ~applied.diagonal(0, -2, -1)[0, 0]
        both = output, reference(q, k, v, applied)
        assert distance(*(with_gradients(x[real], q, k, v) for x in both)) < 1e-5, name
        layout, mode = (call.call_args.kwargs[n] for n in ("input_layout", "sparse_mode"))
        found[name] = "packed" if layout == "TND" else "causal" if mode == 3 else "masked"
    return found


def test_a_mask_under_the_transformer_engine_spec_is_applied_needless_or_refused():
    refused = "A causal layer cannot apply this attention mask"
    assert on_npu(masks_of_a_causal_layer)[0] == {
        "tokens to keep, on the left": "causal",
        "the past": "causal",
        "additive": "causal",
        "too long": "causal",
        "all set": "causal",
        "none set": "causal",
        "causal": "causal",
        "documents": "packed",
        "left padding": "packed",
        "right padding": "causal",
        "a hole": "masked",
        "keys, left padding": "masked",
        "keys, right padding": "causal",
        "a prefix": refused,
        "tokens to keep, on the right": refused,
        "keys to keep": refused,
        "documents to keep": refused,
        "additive documents": refused,
    }
