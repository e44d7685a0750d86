"""Reference: stock Megatron's Mamba layer, on each sequence alone."""

import pytest
import torch

from tests.parity.test_mamba import JOB, Hybrid
from tests.support import hybrids
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

BOUNDS = [0, 2, 9, 20]


def outputs(is_packed):
    layer = Hybrid(JOB).gpt.decoder.layers[0]
    x = torch.randn(20, 1, 32, generator=torch.Generator().manual_seed(0)).to(device())
    if is_packed:
        return layer(x, None, packed_seq_params=hybrids.packed_parameters(BOUNDS)).detach()
    return torch.cat([layer(part, None) for part in x.tensor_split(BOUNDS[1:-1])]).detach()


@pytest.mark.megatron(since="0.16")
def test_no_state_runs_on_into_the_next_sequence():
    torch.testing.assert_close(on_npu(outputs, True)[0], on_reference(outputs, False)[0])
