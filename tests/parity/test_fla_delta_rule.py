"""Reference: stock Megatron's torch route. flash-linear-attention is our miniature of it."""

import importlib.util
import sys

import pytest
import torch

from tests.support import miniature_fla
from tests.support.errors import error_of
from tests.support.kernels import BF16, distance, leaf, needs_emulator, sample
from tests.support.miniature_fla import HALF, DeltaNet
from tests.support.ranks import on_npu

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]

PATCHES = ["fla_convolution", "fla_delta_rule", "fla_l2norm"]


@pytest.mark.feature("flash-linear-attention's kernels, on a miniature of it")
def test_megatron_uses_it_while_it_is_on(tmp_path):
    miniature_fla.assert_it_alone_is_used_and_trains_as_stock(tmp_path, "fla_delta_rule")


def checks_and_guard(site):
    import npu_adapter
    from npu_adapter.acceptance import plain_torch, worker
    from npu_adapter.ops import guard
    from npu_adapter.ops.ssm.convolution import causal_conv1d
    from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule, l2norm

    def results(size=8):
        torch.manual_seed(0)
        (q, k, v), (g, beta) = sample(3, 1, 20, 2, size), torch.rand(2, 1, 20, 2)
        q, k, v, g, beta, x, w = (
            leaf(t, BF16) for t in (q, k / 4, v, -g, beta, sample(1, 20, 8), sample(8, 4))
        )
        rule = chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=[0, 5, 5, 17])[0]
        return [rule, causal_conv1d(x, w, activation="silu")[0], l2norm(q)]

    def forget():
        guard.verdicts.clear()
        guard.peers.wrong_kinds.clear()

    ours = results()
    for name in PATCHES:
        npu_adapter.apply(name)
    errors = [error_of(results), error_of(DeltaNet, HALF)]
    fla = miniature_fla.install(site)
    importlib.import_module("fla.utils")

    fla.utils.IS_NPU = False
    errors.append(error_of(results))
    fla.utils.IS_NPU = True

    worker.load_checks()
    plain_torch._TOKENS, plain_torch._BOUNDS = 40, [[0, 1, 1, 33]]
    outcomes = []
    for fla.factor in (1, 1.05):
        outcomes.append([worker.run(f"kernels.{name}", "")["outcome"] for name in PATCHES])
    forget()
    replaced = distance(results(), ours)
    forget()
    fla.factor, fla.gradient_factor = 1, 1.1
    with torch.no_grad():  # As in the first pass of recomputation, which proves no gradient.
        results()
    replaced += distance(results(), ours)
    forget()
    fla.gradient_factor = 1
    errors += [error_of(result.sum().backward, create_graph=True) for result in results()]
    fla.calls.clear()
    results(size=7)
    assert "fla_delta_rule" not in fla.calls
    fla.calls.clear()
    torch.use_deterministic_algorithms(True)
    forget()
    results()
    alarms, guard.alarms = guard.alarms, []
    return errors, outcomes, replaced, alarms, dict(fla.calls)


def test_check_and_the_guard_find_a_wrong_one_and_a_missing_one_is_named(tmp_path):
    errors, outcomes, replaced, alarms, deterministic_calls = on_npu(
        checks_and_guard, tmp_path, deterministic=False
    )[0]
    assert all("Install fla-core[npu]" in error for error in errors[:3])
    assert all("has no second derivative" in error for error in errors[3:])
    assert "no kernels for this device" in errors[2]
    assert outcomes == [["right"] * 3, ["wrong"] * 3]
    assert replaced == 0
    for part, own in (("the result", alarms[:3]), ("the gradient", alarms[3:])):
        assert sorted(alarm.rpartition("=")[2] for alarm in own if part in alarm) == PATCHES
    assert not deterministic_calls


IMPORTS = b"""
from fla.modules.norm.l2norm import l2norm as normalize
try:
    from fla.modules.l2norm import l2norm
except ImportError:
    l2norm = None
"""


def loaded_after_each_use(site):
    from npu_adapter.mcore.options.conditions import absent
    from npu_adapter.translation.loading import translated_code

    miniature_fla.write(site)
    names, is_absent = {}, absent("fla", "it")(None)
    exec(translated_code(IMPORTS, str(site / "net.py"), "megatron.core.net"), names)
    before = "fla" in sys.modules
    unit = names["normalize"](torch.full((4,), 2.0), eps=0).tolist()
    return is_absent, names["l2norm"], before, unit


def test_it_loads_at_its_first_call_since_that_initialises_the_device(tmp_path):
    found = on_npu(loaded_after_each_use, tmp_path, init=False)
    assert found == [(False, None, False, [0.5] * 4)]


def triton_beside_megatron(site):
    fla = miniature_fla.install(site)
    DeltaNet(HALF).run(1)
    import triton
    import vllm_ascend

    modules = {name: vars(m) for name, m in sys.modules.items() if name.startswith("megatron.")}
    given = [name for name, names in modules.items() if names.get("triton") is triton]
    is_found = importlib.util.find_spec("triton").origin.startswith(str(site))
    return vllm_ascend.triton is fla.triton is triton and is_found, given, sorted(fla.calls)


@pytest.mark.slow
def test_other_packages_in_the_process_keep_triton(tmp_path):
    found = on_npu(triton_beside_megatron, tmp_path, enable=["fla_delta_rule"], deterministic=False)
    assert found == [(True, [], ["fla_delta_rule"])]
