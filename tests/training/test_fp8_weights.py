"""How often weights are rounded to FP8, and that no pass multiplies by an outdated one."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch

from tests.support import gpt, specs
from tests.support.fp8 import RECIPES
from tests.support.fp8_jobs import DENSE, MOE, Trainer, in_fp8
from tests.support.kernels import BF16, needs_emulator, unguarded
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import on_npu

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def count_roundings():
    """From now on. Return the counts by layer."""
    from npu_adapter.mcore.fp8.linear import _Call

    counts, quantize = Counter(), _Call.quantize

    def counting(call, role, *args):
        counts[call.layer] += role == "weight"
        return quantize(call, role, *args)

    mock.patch.object(_Call, "quantize", counting).start()
    return counts


class OwnLoop(Trainer):
    announces = True

    def passes(self):
        if self.announces:
            self.gpt.set_is_first_microbatch()
        reports, batches = [], self.micro_batches()
        for rows in batches:
            loss, report = self.loss(self.model(**self.model_inputs(rows)))
            (loss / len(batches)).backward()
            reports.append(report)
        self.config.finalize_model_grads_func([self.model])
        return reports


class Silent(OwnLoop):
    announces = False


@unguarded
def second_steps(recipe):
    from npu_adapter import emulator

    counts, found = count_roundings(), {}
    plain = specs.configured(MOE, num_layers=1, **FULL)
    job = in_fp8(plain, recipe)
    for name, trainer in {
        "bf16": Trainer(plain),
        "schedule": Trainer(job),
        "own loop": OwnLoop(job),
        "silent": Silent(job),
        "no cache": Trainer(specs.configured(job, disable_parameter_transpose_cache=True)),
    }.items():
        trainer.train_step()
        counts.clear()
        emulator.reset_usage()
        pinning = mock.Mock(wraps=torch.Tensor.pin_memory)
        with mock.patch.object(torch.Tensor, "pin_memory", lambda x, pin=pinning: pin(x)):
            losses = [report["loss"] for report in trainer.passes()]
        usage = emulator.usage()
        # A copy to the device waits too, unless it is from pinned memory.
        waits = usage.syncs, usage.launches["copy_to_device"] - pinning.call_count
        found[name] = [*counts.values()], waits, torch.stack(losses).tolist()
    return found


@pytest.mark.slow
@pytest.mark.deterministic
@pytest.mark.parametrize(
    "recipe", ["delayed", *(pytest.param(name, marks=pytest.mark.long) for name in RECIPES[:3])]
)
def test_a_recomputed_moe_rounds_each_weight_once_and_adds_no_wait_for_the_host(recipe):
    (found,) = on_npu(second_steps, recipe)
    # Attention, the routed and the shared experts have two each. Two micro-batches run twice.
    assert found["schedule"][0] == found["own loop"][0] == [1] * 6
    assert found["silent"][0] == found["no cache"][0] == [4] * 6
    assert found["schedule"][1] == found["bf16"][1]
    assert found["own loop"][2] == found["schedule"][2]
    assert found["silent"][2] == found["no cache"][2]


def roundings_in_a_step(iteration, model, counts=[]):  # noqa: B006
    counts[:] = counts or [count_roundings()]
    found = [*counts[0].values()]
    counts[0].clear()
    return found


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_interleaved_pipeline_rounds_each_weight_once(recipe, tmp_path):
    flags = f"""{LLAMA} --bf16 --fp8-format hybrid --fp8-recipe {recipe} --fp8-param-gather
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --train-iters 3
        --num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1
        --num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"""
    options = {"env": {"NPU_ADAPTER_CHIP": "A5"}, "after_step": roundings_in_a_step}
    for rank in pretrain(tmp_path, flags, world=2, **options):
        assert rank["observed"][1:] == [[1] * 8] * 2


@unguarded
def after_each_change():
    """By how much a layer's output has changed, once its weight has been halved."""
    from megatron.core.extensions.transformer_engine import TELinear
    from megatron.core.fp8_utils import get_fp8_context

    from npu_adapter.mcore.fp8.kept_weights import kept

    gpt.start_megatron()
    config = gpt.transformer_config(in_fp8(DENSE, "mxfp8"))
    options = {"parallel_mode": None, "bias": False, "skip_bias_add": False, "config": config}
    layer = TELinear(64, 64, init_method=config.init_method, **options)
    x, counts = torch.ones(32, 64, dtype=BF16, device="npu"), count_roundings()

    def forward(mode=contextlib.nullcontext):
        with mode(), get_fp8_context(config):
            return layer(x)[0].detach().float().norm().item()

    def halve():
        layer.weight.data.mul_(0.5)

    class Halving(torch.optim.SGD):
        def step(self):
            halve()

    def announce():
        layer.is_first_microbatch = True

    def schedule():
        with kept.in_schedule():
            announce()

    # What precedes the first pass, and what happens between that and the second.
    cases = {
        "never announced": ([], [halve]),
        "announced in a schedule": ([schedule], [halve]),
        "announced again": ([announce], [halve, announce]),
        "an optimizer": ([announce], [Halving(layer.parameters()).step]),
        "in place": ([announce], [lambda: layer.weight.detach().mul_(0.5)]),
        "a load": ([announce], [lambda: layer.load_state_dict({"weight": layer.weight / 2})]),
        "new memory": ([announce], [lambda: setattr(layer.weight, "data", layer.weight / 2)]),
        "a schedule": ([announce], [schedule, halve]),
        "a merge around an evaluation": ([announce], [lambda: forward(torch.no_grad), halve]),
        "a merge in eval mode": ([announce], [layer.eval, halve]),
        "a merge for an evaluation": ([announce], [halve]),
    }
    found = {}
    for name, (before, between) in cases.items():
        layer.train()
        [action() for action in before]
        first = forward()
        [action() for action in between]
        found[name] = (forward(torch.no_grad) if "for an" in name else forward()) / first
    counts.clear()
    announce()
    forward(), forward()
    return found, counts[layer], layer.is_first_microbatch


def test_outside_a_schedule_a_weight_is_kept_only_for_an_announced_step():
    ((found, roundings, is_first),) = on_npu(after_each_change)
    assert found == dict.fromkeys(found, 0.5)
    assert roundings == 1 and not is_first
