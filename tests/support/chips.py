"""For tests whose route depends on the chip."""

import functools

from tests.support.ranks import on_npu


def _has_a5():
    import torch_npu

    return torch_npu.npu.get_soc_version() >= 260


@functools.cache
def ranks_are_a5():
    """Call it in the test's own process."""
    return on_npu(_has_a5)[0]
