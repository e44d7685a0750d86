"""Reference: stock Megatron given the same options."""

import types

import pytest

from npu_adapter.errors import UnsupportedError
from tests.support import arguments, gpt, specs
from tests.support.ranks import on_npu, on_reference

IN_CONFIG = {
    "--fp8-format": {"fp8": "hybrid"},
    "--tp-comm-overlap": {"tp_comm_overlap": True},
    "--enable-cuda-graph": {"enable_cuda_graph": True},
    "--moe-router-dtype": {"moe_router_dtype": "fp64"},
    "--moe-token-dispatcher-type": {"moe_token_dispatcher_type": "flex"},
    "--cpu-offloading-num-layers": {"cpu_offloading": True, "cpu_offloading_num_layers": 1},
}
ON_THE_COMMAND_LINE = [
    "--fp8-format hybrid",
    "--fp8-param-gather",
    "--cuda-graph-impl local",
    "--tp-comm-overlap",
    "--use-precision-aware-optimizer",
    "--delay-wgrad-compute",
    "--moe-router-dtype fp64",
    "--moe-router-fusion",
    "--use-nccl-ub",
    "--fine-grained-activation-offloading",
    "--experimental-attention-variant dsa",
    "--log-straggler",
    "--record-memory-history",
    "--profile",
    "--cross-entropy-fusion-impl te --cross-entropy-loss-fusion",
]


def refusal(function, *args, **kwargs):
    with pytest.raises(UnsupportedError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def refusals_of_configs():
    messages = {
        flag: refusal(gpt.transformer_config, gpt.Job(config=settings))
        for flag, settings in IN_CONFIG.items()
    }
    messages["--use-precision-aware-optimizer"] = refusal(
        gpt.Trainer,
        gpt.Job(distributed_optimizer=True, optimizer={"use_precision_aware_optimizer": True}),
    )
    return messages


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
    refuse_unsupported(types.SimpleNamespace(**offloaded, cross_entropy_fusion_impl="te"))
    specs.pretend_transformer_engine()
    return refusal(refuse_unsupported, types.SimpleNamespace(fp8="e4m3", enable_cuda_graph=True))


def test_harmless_combinations_pass_and_an_installed_transformer_engine_may_serve_fp8():
    message = on_npu(what_passes, init=False)[0]
    assert "--enable-cuda-graph" in message and "fp8" not in message


def test_what_is_served_trains_as_stock_megatron():
    job = specs.configured(specs.MODELS["moe"].but(steps=2), moe_router_dtype="fp32")
    expected = on_reference(specs.train, job)[0]["losses"]
    assert on_npu(specs.train, job)[0]["losses"] == pytest.approx(expected, rel=1e-5)


def train_without_the_patch(job):
    import npu_adapter

    npu_adapter.undo("unsupported")
    return gpt.train(job)


def test_off_fp8_is_ignored_in_silence():
    job = gpt.Job(steps=1, batch=1)
    asked = job.but(config={"fp8": "hybrid"})
    assert on_npu(train_without_the_patch, asked) == on_npu(gpt.train, job)
