"""Triton needs a card, so this stands in for flash-linear-attention. It has that package's
arguments and limits, and computes by the definitions. It shows the routing, and not the kernels."""

import sys

import torch

from tests.parity.test_gated_delta_net import JOB, DeltaNet
from tests.support import hybrids
from tests.support.kernels import BF16, distance, leaf, sample
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

HALF = JOB.but(dtype=BF16, sequence=16, steps=2)
FILES = {
    "triton/__init__.py": "__version__ = '3.6.0'",
    "triton/language.py": "",
    "vllm_ascend.py": "try:\n import triton.language\nexcept ImportError:\n triton = None",
    "fla/__init__.py": """
import collections, torch, triton
from tests.support import recurrences
torch.npu.current_device()  # As Triton-Ascend does when fla asks it for the chip's properties.
calls, factor, gradient_factor = collections.Counter(), 1, 1
def run(patch, definition, *tensors, cu_seqlens=None, **options):
    calls[patch] += 1
    if cu_seqlens is not None:
        assert cu_seqlens.device == tensors[0].device and cu_seqlens.diff().min() > 0
        assert cu_seqlens[-1] == tensors[0].shape[1]
        options["cu_seqlens"] = cu_seqlens.tolist()
    found = definition(*(t if t is None else t.cpu().float() for t in tensors), **options)
    found = factor * (found if patch == "fla_l2norm" else found[0])
    return (found + (gradient_factor - 1) * (found - found.detach())).to(tensors[0])
""",
    "fla/utils.py": "IS_NPU = True",
    "fla/modules/causal_conv1d.py": """
from fla import recurrences, run
def causal_conv1d(x, weight=None, bias=None, residual=None, activation=None, cu_seqlens=None):
    y = run("fla_convolution", recurrences.convolution, x, weight, bias, cu_seqlens=cu_seqlens)
    return y, None
""",
    "fla/modules/norm/l2norm.py": """
from fla import recurrences, run
def l2norm(x, eps=1e-6):
    return run("fla_l2norm", recurrences.l2norm, x, eps=eps)
""",
    "fla/ops/gated_delta_rule.py": """
from fla import recurrences, run
def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, **options):
    assert scale == k.shape[-1] ** -0.5
    assert k.shape[-1] <= 256 and k.shape[-1] % 2 == v.shape[-1] % 2 == 0
    return run("fla_delta_rule", recurrences.delta_rule, q, k, v, g, beta, **options), None
""",
}


def write(folder):
    for name, source in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    sys.path.insert(0, str(folder))


def install(folder):
    write(folder)
    import fla

    return fla


def _train_and_pack(folder, patch):
    import npu_adapter

    fla = install(folder)
    npu_adapter.apply(patch)
    trainer = DeltaNet(HALF)
    run, used = trainer.run(HALF.steps), [sorted(fla.calls)]
    fla.calls.clear()
    layer = trainer.gpt.decoder.layers[0].self_attention
    x = leaf(sample(20, 1, layer.config.hidden_size), BF16)
    packed = layer(x, None, packed_seq_params=hybrids.packed_parameters([0, 2, 9, 20]))[0]
    used.append(sorted(fla.calls))
    fla.calls.clear()
    npu_adapter.undo(patch)
    alone = torch.cat([layer(part, None)[0] for part in x.split([2, 7, 11])])
    npu_adapter.apply(patch)  # The matrix counts the patches that are on at the end.
    return run, [*used, sorted(fla.calls)], distance([packed], [alone])


def assert_it_alone_is_used_and_trains_as_stock(folder, patch):
    ((run, used, packing_error),) = on_npu(_train_and_pack, folder, patch, deterministic=False)
    assert used == [[patch], [patch], []] and packing_error < 2e-2
    assert_same_run(run, on_reference(hybrids.train, DeltaNet, HALF)[0], 2e-2, relative=True)
