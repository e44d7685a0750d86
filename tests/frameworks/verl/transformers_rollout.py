"""A rollout for verl that samples with transformers on the CPU, from the weights that the actor
exports. It takes the place of vLLM, SGLang and TensorRT-LLM, none of which runs on the emulator.

The weights travel as they do to vLLM on a card without IPC: through verl's own sender and receiver,
in buckets of shared memory. The sampler writes what it has after each update to the job's folder.

``VERL_USE_EXTERNAL_MODULES`` names this module. It supports one replica.
"""

import importlib.util
import os
from pathlib import Path

import ray
import torch
import transformers
import zmq
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

NAME = "transformers"
# verl's smallest, 1 MB, would hold the whole model.
BUCKET_BYTES = 2**16
MILLISECONDS = 300_000


def transfer_end(side, **options):
    """verl's sender or receiver. Their package demands vLLM, and their file does not."""
    file = Path(base.__file__).with_name("vllm_rollout") / "bucketed_weight_transfer.py"
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(transfer := importlib.util.module_from_spec(spec))
    transfer.is_support_ipc = lambda: False  # It would ask npu-smi.
    # verl's own sockets lie in /tmp. This folder is the job's.
    socket = f"ipc://{os.environ['RAY_TMPDIR']}/weights"
    end = getattr(transfer, f"BucketedWeight{side}")(socket, use_shm=True, **options)
    end.zmq_context = zmq.Context()
    end.zmq_context.rcvtimeo = end.zmq_context.sndtimeo = end.zmq_context.linger = MILLISECONDS
    return end


class Sampler:
    def __init__(self, folder, length):
        config = transformers.AutoConfig.from_pretrained(folder)
        # Random weights: only those that the actor sends can give its log-probabilities.
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.length, self.step = length, None
        torch.manual_seed(0)

    def receive(self, step):
        buckets = []

        def load(weights, is_last):
            assert not self.model.load_state_dict(dict(weights), strict=False).unexpected_keys
            buckets.append(len(weights))

        transfer_end("Receiver", device=torch.device("cpu")).receive_weights(load)
        self.step = step
        update = {"weights": self.model.state_dict(), "buckets": buckets}
        torch.save(update, Path(os.environ["SAMPLER_FOLDER"], f"update_{step}.pt"))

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
        if torch.distributed.get_rank() != 0:
            list(weights)  # Every rank takes part in the export's collectives.
            return
        received = ray.get_actor(NAME).receive.remote(global_steps)
        sender = transfer_end("Sender")
        sender.bucket_size = BUCKET_BYTES
        await sender.async_send_weights(weights)
        await received

    async def resume(self, tags):
        """The sampler holds nothing on a card. This notes what a real cache would have to share."""
        if tags == ["kv_cache"]:
            name = f"held_{torch.distributed.get_rank()}"
            with Path(os.environ["SAMPLER_FOLDER"], name).open("a") as file:
                print(torch.npu.memory_allocated(), file=file)

    async def release(self):
        """Nor has it anything to free there."""


RolloutReplicaRegistry.register(NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.WeightSender"
