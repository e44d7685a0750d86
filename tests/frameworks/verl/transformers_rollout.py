"""A rollout for verl that samples with transformers on the CPU, from the weights that the actor
exports. It takes the place of vLLM, SGLang and TensorRT-LLM, none of which runs on the emulator.

``VERL_USE_EXTERNAL_MODULES`` names this module. It supports one replica.
"""

import ray
import torch
import transformers
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

NAME = "transformers"


class Sampler:
    def __init__(self, folder, length):
        config = transformers.AutoConfig.from_pretrained(folder)
        # Random weights: only those that the actor sends can give its log-probabilities.
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.length, self.step = length, None
        torch.manual_seed(0)

    def load(self, weights, step):
        assert not self.model.load_state_dict(weights, strict=False).unexpected_keys
        self.step = step

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **request):
        tokens, log_probs = list(prompt_ids), []
        for _ in range(self.length):
            logits = self.model(torch.tensor([tokens])).logits[0, -1]
            choice = torch.distributions.Categorical(logits=logits / sampling_params["temperature"])
            token = choice.sample()
            tokens.append(token.item())
            log_probs.append(choice.log_prob(token).item())
        return TokenOutput(
            token_ids=tokens[len(prompt_ids) :],
            log_probs=log_probs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(RolloutReplica):
    async def launch_servers(self):
        sampler = ray.remote(Sampler).options(name=NAME)
        self._server_handle = sampler.remote(self.model_config.path, self.config.response_length)
        self._server_address = NAME


class WeightSender(base.BaseRollout):
    async def update_weights(self, weights, global_steps=None, **options):
        # Every rank takes part in the export's collectives.
        weights = {name: weight.cpu() for name, weight in weights}
        if torch.distributed.get_rank() == 0:
            await ray.get_actor(NAME).load.remote(weights, global_steps)

    async def resume(self, tags):
        """The sampler holds nothing on a card."""

    async def release(self):
        """Nor has it anything to free there."""


RolloutReplicaRegistry.register(NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.WeightSender"
