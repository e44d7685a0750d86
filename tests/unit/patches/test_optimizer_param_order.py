"""The optimizer's state under each parameter's name is that parameter's."""

import torch

from tests.support import gpt
from tests.support.rank import device
from tests.support.ranks import on_npu


def weights_in_the_optimizers_state():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    trainer = gpt.Trainer(gpt.Job(dtype=torch.bfloat16, distributed_optimizer=True))
    half, module = trainer.model.module, trainer.gpt
    module.decoder.gain = torch.nn.Parameter(torch.full([32], 7.0, device=device()))
    model = type(trainer.model)(trainer.config, trainer.ddp_config, half)
    config = OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=True)
    (optimizer,) = get_megatron_optimizer(config, [model]).chained_optimizers
    params = [module.decoder.gain, module.decoder.final_layernorm.weight]
    saved = [optimizer._get_main_param_and_optimizer_states(p)["param"].detach() for p in params]
    return saved, [param.detach().float() for param in params]


def test_with_fp32_and_bf16_parameters_each_is_saved_with_its_own_state():
    torch.testing.assert_close(*on_npu(weights_in_the_optimizers_state)[0])
