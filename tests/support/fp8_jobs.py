"""Small models whose widths and lengths hold whole MX blocks, also when two ranks split them."""

import torch

from tests.support import fp8, gpt, specs

_WIDE = {"hidden_size": 64, "ffn_hidden_size": 128}
_COMMON = {"spec": "te", "dtype": torch.bfloat16, "sequence": 64, "steps": 2, "batch": 2}
_FUSED = {"gradient_accumulation_fusion": True}
_EXPERTS = {"moe_grouped_gemm": True, "moe_ffn_hidden_size": 64}

DENSE = gpt.Job(**_COMMON, config=_WIDE | _FUSED)
MOE, MLA = (
    specs.configured(specs.MODELS[name].but(**_COMMON), **DENSE.config, **_EXPERTS)
    for name in ("moe", "mla")
)


def in_fp8(job, recipe, **config):
    """Call it in a rank, which it makes an A5."""
    fp8.as_a5()
    return specs.configured(job, fp8="hybrid", fp8_recipe=recipe, **config)


class Trainer(specs.Trainer):
    """Several may follow each other in one process, each with a layout of its own."""

    def __init__(self, job):
        if job.spec == "local":
            job = specs.configured(job, gradient_accumulation_fusion=False)
        super().__init__(job)

    def start(self):
        from megatron.core import parallel_state

        config = self.config
        layout = self.job.tp, self.job.pp, config.context_parallel_size, self.job.groups
        layout += (config.expert_model_parallel_size,)
        if layout != getattr(Trainer, "layout", None):
            parallel_state.destroy_model_parallel()
            super().start()
        Trainer.layout = layout

    def build_gpt(self):
        return gpt.gpt_model(self.job, self.config, self.layer_spec())

    def record(self):
        """The losses, the norms, and this rank's gradients by name, of each step."""
        seen, step = [], self.optimizer.step

        def recording_step():
            named = self.gpt.named_parameters()
            seen.append({_in_either_spec(name): p.main_grad.cpu() for name, p in named})
            seen[-1] = {name: gradient.clone() for name, gradient in seen[-1].items()}
            return step()

        self.optimizer.step = recording_step
        return self.run(self.job.steps) | {"gradients": seen}


def _in_either_spec(name):
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")


def train(job):
    return Trainer(job).record()


def apart(found, wanted):
    """The largest relative distance of a step's whole gradient."""
    distances = []
    for ours, theirs in zip(found["gradients"], wanted["gradients"], strict=True):
        assert ours.keys() == theirs.keys()
        a, b = (torch.cat([step[name].flatten() for name in ours]) for step in (ours, theirs))
        distances.append((a - b).norm() / b.norm())
    return torch.stack(distances).max().item()
