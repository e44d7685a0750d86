"""Reference: stock Megatron's torch route. flash-linear-attention is our miniature of it."""

import pytest

from tests.support import miniature_fla
from tests.support.kernels import needs_emulator

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]


@pytest.mark.feature("flash-linear-attention's kernels, on a miniature of it")
def test_megatron_uses_it_while_it_is_on(tmp_path):
    miniature_fla.assert_it_alone_is_used_and_trains_as_stock(tmp_path, "fla_l2norm")
