"""Reference: stock Megatron given the same options."""

import os
import types

import pytest
import torch

from npu_adapter.errors import UnsupportedError
from tests.support import arguments, gpt, specs
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import on_npu, on_reference

IN_CONFIG = {
    "--fp8-format": {"fp8": "hybrid"},
    "--moe-router-dtype": {"moe_router_dtype": "fp64"},
}
ON_THE_COMMAND_LINE = [
    "--fp8-format hybrid",
    "--fp8-param-gather",
    "--moe-router-dtype fp64",
    "--batch-invariant-mode",
    "--enable-ft-package",
]


def refusal(function, *args, **kwargs):
    os.environ["NPU_ADAPTER_CHIP"] = "A2"  # An A5 has FP8.
    with pytest.raises(UnsupportedError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def refusals_of_configs():
    return {
        flag: refusal(gpt.transformer_config, gpt.Job(config=settings))
        for flag, settings in IN_CONFIG.items()
    }


@pytest.mark.feature("Unsupported options are refused by name")
def test_a_config_is_refused_when_it_is_made_naming_the_flag():
    for flag, message in on_npu(refusals_of_configs)[0].items():
        assert flag in message and message.count("\n") == 1


def refusals_of_arguments():
    together = refusal(arguments.validate, " ".join(ON_THE_COMMAND_LINE))
    return [refusal(arguments.validate, flags) for flags in ON_THE_COMMAND_LINE], together


def test_arguments_are_refused_before_megatrons_own_checks_and_all_at_once():
    messages, together = on_npu(refusals_of_arguments, init=False, training=True)[0]
    for flags, message in zip(ON_THE_COMMAND_LINE, messages, strict=True):
        assert flags.split()[0] in message and flags.split()[0] in together


class LateTrainer(gpt.Trainer):
    def build_gpt(self):
        self.config.fp8 = "e4m3"
        return super().build_gpt()


def refusal_of_a_late_option():
    return refusal(LateTrainer, gpt.Job())


def test_an_option_set_on_a_finished_config_is_refused_when_the_model_is_built():
    assert "--fp8-format (fp8='e4m3')" in on_npu(refusal_of_a_late_option)[0]


def what_passes():
    from npu_adapter.mcore.options.refusals import refuse_unsupported

    offloaded = {"use_precision_aware_optimizer": True, "optimizer_cpu_offload": True}
    refuse_unsupported(types.SimpleNamespace(**offloaded))
    specs.pretend_transformer_engine()
    return refusal(refuse_unsupported, types.SimpleNamespace(fp8="e4m3", use_kitchen=True))


def test_harmless_combinations_pass_and_an_installed_transformer_engine_may_serve_fp8():
    message = on_npu(what_passes, init=False)[0]
    assert "--use-kitchen" in message and "fp8" not in message


def test_what_is_served_trains_as_stock_megatron():
    job = specs.configured(specs.MODELS["moe"].but(steps=2), moe_router_dtype="fp32")
    expected = on_reference(specs.train, job)[0]["losses"]
    assert on_npu(specs.train, job)[0]["losses"] == pytest.approx(expected, rel=1e-5)


def train_without_the_patch(job):
    import npu_adapter

    npu_adapter.undo("unsupported")
    return gpt.train(job)


def train_on_an_a2(job):
    os.environ["NPU_ADAPTER_CHIP"] = "A2"
    return train_without_the_patch(job) if job.config else gpt.train(job)


@pytest.mark.deterministic
def test_off_fp8_is_ignored_in_silence():
    job = gpt.Job(steps=1, batch=1)
    asked = job.but(config={"fp8": "hybrid"})
    assert on_npu(train_on_an_a2, asked) == on_npu(train_on_an_a2, job)


FOR_SPEED = {
    "cuda_graph_impl": "transformer_engine",
    "cuda_graph_scope": "attn",
    "moe_token_dispatcher_type": "flex",
    "moe_enable_deepep": True,
    "moe_router_fusion": True,
    "transformer_impl": "inference_optimized",
    "inference_fuse_tp_communication": True,
    "tp_comm_overlap": True,
    "delay_wgrad_compute": True,
    "symmetric_ar_type": "two_shot",
    "use_te_activation_func": True,
    "use_transformer_engine_op_fuser": True,
    "fused_single_qkv_rope": True,
    "cpu_offloading": True,
    "cpu_offloading_num_layers": 1,
    "memory_efficient_layer_norm": True,
}


def known_speed_options():
    from megatron.core.transformer import TransformerConfig

    fields = TransformerConfig.__dataclass_fields__
    graphs = {} if "cuda_graph_impl" in fields else {"enable_cuda_graph": True}
    return {name: value for name, value in FOR_SPEED.items() if name in fields} | graphs


class TunedLate(specs.Trainer):
    def layer_spec(self):
        vars(self.config).update(known_speed_options())
        return super().layer_spec()


def train_tuned(job, late):
    if late:
        return TunedLate(job).run(job.steps)
    return specs.train(specs.configured(job, **known_speed_options()))


@pytest.mark.feature("Options for speed run on what an NPU has")
@pytest.mark.deterministic
def test_options_for_speed_change_no_number_and_rank_0_says_so_once():
    job = specs.configured(specs.MODELS["moe"].but(steps=2), expert_model_parallel_size=2)
    plain = on_npu(specs.train, job, world=2)
    assert "not supported on an NPU" not in plain.output
    for late in (False, True):
        tuned = on_npu(train_tuned, job, late, world=2)
        torch.testing.assert_close(list(tuned), list(plain), rtol=0, atol=0)
        for said in ("(moe_token_dispatcher_type='flex')", "--tp-comm-overlap", "CUDA graphs"):
            assert tuned.output.count(said) == 1


GPU_SCRIPT = """
    --cuda-graph-impl local --cuda-graph-scope full_iteration --optimizer-cuda-graph
    --tp-comm-overlap --delay-wgrad-compute --use-nccl-ub --use-sharp --log-straggler --log-energy
    --cpu-offloading-num-layers 1
    --cross-entropy-fusion-impl te --transformer-impl inference_optimized --te-rng-tracker
"""


@pytest.mark.deterministic
def test_a_script_tuned_for_gpus_trains_as_without_the_tuning(tmp_path):
    flags = f"{LLAMA} --cross-entropy-loss-fusion --train-iters 2"
    plain, tuned = pretrain(tmp_path, flags), pretrain(tmp_path, f"{flags} {GPU_SCRIPT}")
    assert tuned == plain and len(plain[0]["losses"]) == 2
    assert tuned.output.count("--cuda-graph-impl (") == tuned.output.count("--use-nccl-ub (") == 1


class TunedWrappers(gpt.Trainer):
    def distribute(self, module):
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

        settings = DistributedDataParallelConfig()
        settings.nccl_ub = True
        return DistributedDataParallel(self.config, settings, module)


def buffers_set_late():
    trainer = TunedWrappers(gpt.Job())
    return trainer.model.ddp_config.nccl_ub


def test_nccl_buffers_set_on_a_finished_config_are_turned_off():
    assert on_npu(buffers_set_late) == [False]
