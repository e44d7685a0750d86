"""Dense, MoE and MLA models under either layer spec, which start from a checkpoint's weights."""

import sys
import types
from pathlib import Path

import torch.distributed as dist

from tests.support import gpt, stock_mends
from tests.support.rank import on_npu_side

_EXPERTS = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_router_topk": 2,
    "moe_router_load_balancing_type": "none",
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_intermediate_size": 16,
    "moe_grouped_gemm": False,
}
_LATENT_ATTENTION = {
    "multi_latent_attention": True,
    "num_query_groups": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 8,
    "qk_layernorm": True,
    "rope_type": "rope",
}

MODELS = {
    "gpt": gpt.Job(llama=False, steps=3, batch=2),
    "llama": gpt.Job(steps=3, batch=2, config={"qk_layernorm": True}),
    "moe": gpt.Job(steps=3, batch=2, config=_EXPERTS),
    # As DeepSeek's: a dense layer, and then one of experts.
    "mla": gpt.Job(
        steps=3, batch=2, config={**_LATENT_ATTENTION, **_EXPERTS, "moe_layer_freq": [0, 1]}
    ),
}


def configured(job, **settings):
    return job.but(config={**job.config, **settings})


class Trainer(gpt.Trainer):
    def __init__(self, job, weights=None):
        self.weights = weights
        super().__init__(job)

    def layer_spec(self):
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        if not self.config.num_moe_experts:
            return super().layer_spec()
        if not on_npu_side():
            stock_mends.let_the_router_run()
            stock_mends.let_latent_attention_run()
        return get_gpt_decoder_block_spec(
            self.config,
            use_transformer_engine=self.job.spec == "te",
            normalization=self.config.normalization,
        )

    def distribute(self, module):
        from megatron.core import dist_checkpointing

        if self.weights:
            module.load_state_dict(dist_checkpointing.load(self.sharded_weights(), self.weights))
        return super().distribute(module)

    def sharded_weights(self):
        return self.gpt.sharded_state_dict(metadata=gpt.checkpoint_metadata())

    def save_weights(self, folder):
        from megatron.core import dist_checkpointing

        Path(folder).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self.sharded_weights(), folder)


def train(job, load=None, save=None):
    """Start from the weights in `load`, and put those same first weights in `save`."""
    trainer = Trainer(job, load)
    if save:
        trainer.save_weights(save)
    return trainer.run(job.steps)


def pretend_transformer_engine():
    """For the rest of this rank's life, one is installed and imports."""
    for name in ("transformer_engine", "transformer_engine.pytorch"):
        sys.modules[name] = types.ModuleType(name)
