"""Reference: stock Megatron's GPTModel, which is handed the factor directly."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support import gpt
from tests.support.checkpoints import without
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(until="0.19")


def gradients(**rope):
    """Those of the second step. Only the slowest frequencies are scaled, so the rows are long."""
    from megatron.core import parallel_state

    class Trainer(gpt.Trainer):
        def build_gpt(self):
            return gpt.gpt_model(self.job, self.config, self.layer_spec(), rotary_base=5e5, **rope)

    parallel_state.destroy_model_parallel()
    trainer = Trainer(gpt.Job(batch=1, sequence=256))
    losses = trainer.run(2)["losses"]
    return torch.tensor(losses), torch.cat(
        [p.main_grad.flatten() for p in trainer.gpt.parameters()]
    )


def with_factors():
    scaled = [gradients(rope_scaling=True, rope_scaling_factor=factor) for factor in (32, 8)]
    return [*scaled, gradients()]


def under_the_flag():
    """As pretrain_gpt.py builds it. Before 0.17 no wheel has the module that holds the flags."""
    import npu_adapter

    flags = SimpleNamespace(rope_scaling_factor=32.0, reset_attention_mask=False)
    sys.modules["megatron.training.global_vars"] = SimpleNamespace(_GLOBAL_ARGS=flags)
    own = gradients(rope_scaling=True, rope_scaling_factor=8), gradients()
    fixed = gradients(rope_scaling=True)
    unfixed = without("rope_scaling_factor", lambda: gradients(rope_scaling=True))
    npu_adapter.apply("rope_scaling_factor")  # The matrix counts only patches that are on.
    return fixed, *own, unfixed


@pytest.mark.feature("Llama 3's scaled RoPE")
def test_the_flag_reaches_a_scaled_model_that_names_no_factor():
    of_32, of_8, unscaled = on_reference(with_factors)[0]
    found = on_npu(under_the_flag)[0]
    torch.testing.assert_close(found, (of_32, of_8, unscaled, of_8), rtol=1e-5, atol=1e-6)
    assert (of_32[1] - of_8[1]).abs().max() > 1e-5


def configured_factor():
    from megatron.training import argument_utils, arguments

    from tests.support import pretrain

    flags = f"{pretrain.BASE} {pretrain.LLAMA} --use-rope-scaling --rope-scaling-factor 32"
    sys.argv[1:] = flags.split()
    args = arguments.validate_args(arguments.parse_args())
    return argument_utils.gpt_config_from_args(args).rope_scaling_factor


@pytest.mark.megatron(since="0.19", until="0.19")
@pytest.mark.feature("Llama 3's scaled RoPE")
def test_the_flag_reaches_the_models_config():
    assert on_npu(configured_factor, init=False, training=True) == [32]
