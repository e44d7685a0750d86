"""Reference: stock Megatron's RoPE on the first channels, as DeepSeek-V3.2's indexer applies it."""

import copy
from types import SimpleNamespace

import pytest
import torch

from tests.parity.test_dsa_kernels import TOY, layers_of
from tests.support.gpt import start_megatron
from tests.support.kernels import distance, leaf, with_gradients
from tests.support.rank import megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.16")


def rotated():
    from megatron.core.models.common.embeddings import apply_rotary_pos_emb

    start_megatron()
    indexer = layers_of(SimpleNamespace(**TOY | {"head": 12}), {})[0].indexer
    x, angles = leaf(torch.randn(6, 2, 3, 12)), indexer.rotary_pos_emb(6)
    if not on_npu_side():
        config = copy.copy(indexer.config)
        config.multi_latent_attention = False
        first = apply_rotary_pos_emb(x[..., :4], angles, config, mscale=1.5)
        return with_gradients(torch.cat([first, x[..., 4:]], -1), x)
    results = [with_gradients(indexer._apply_rope(x, angles, 1.5), x)]
    if megatron_release() < (0, 19):
        import npu_adapter

        npu_adapter.undo("dsa_indexer_rope")
        results.append(with_gradients(indexer._apply_rope(x, angles, 1.5), x))
    return results


def test_the_first_channels_turn_in_halves_and_only_with_the_patch():
    (wanted,), ((found, *without),) = on_reference(rotated), on_npu(rotated)
    assert distance(found, wanted) < 1e-6
    assert all(distance(each, wanted) > 0.1 for each in without)
