"""The differential test's draws of a gated delta net, with the patches for flash-linear-attention.

It is our miniature of that package. So this shows the routing and the guard's own passes, under
packs, recomputation, offloading, hooks and frozen weights, and nothing about its kernels.
"""

import dataclasses
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support import differential, miniature_fla
from tests.support.kernels import F32, needs_emulator
from tests.support.rank import on_npu_side
from tests.training.test_differential import draw

pytestmark = [pytest.mark.slow, needs_emulator, pytest.mark.megatron(since="0.16")]

PATCHES = {"fla_convolution", "fla_delta_rule", "fla_l2norm"}


def run_all(cases, folder):
    if not on_npu_side():
        return differential.run_all(cases, folder)
    import npu_adapter
    from npu_adapter.ops import guard
    from npu_adapter.ops.ssm import fla_kernels

    fla_kernels.DTYPES = (F32,)  # The miniature is exact in it, so the limits can be tight.
    fla = miniature_fla.install(Path(folder, f"site{dist.get_rank()}"))
    for name in PATCHES:
        npu_adapter.apply(name)
    for index, case in cases.items():
        guard.verdicts.clear()
        differential.run_all({index: case}, folder)
    assert not guard.alarms and set(fla.calls) == PATCHES


@pytest.mark.parametrize("count", [3, pytest.param(16, marks=pytest.mark.long)])
def test_losses_gradients_and_updates_match_stock(count):
    drawn = (case for case in map(draw, itertools.count()) if case.model == "delta net")
    changes = {"dtype": F32, "deterministic": False}
    cases = [dataclasses.replace(case, **changes) for case in itertools.islice(drawn, count)]
    with mock.patch.object(differential, "run_all", run_all):
        found = differential.faults(cases)
    reports = [(case, each) for case, each in zip(cases, found, strict=True) if each]
    assert not reports, str(reports)
