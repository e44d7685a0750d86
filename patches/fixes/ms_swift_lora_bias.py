"""With `--lora_bias all`, ms-swift trains biases that it saves in no adapter."""

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

PATCH = Patch(
    "ms_swift_lora_bias",
    "Refuses to train biases that ms-swift would not save.",
    [
        Target(
            "swift.megatron.trainers.base:BaseMegatronTrainer._prepare_peft_model(self, models)",
            around(f"{__name__}:refuse_biases_that_no_adapter_saves"),
        )
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
    fix=Fix([], None),
)


def refuse_biases_that_no_adapter_saves(original: Original, trainer: Any, models: Any) -> Any:
    import torch

    adapted = original(trainer, models)
    if trainer.args.tuner_type != "full" and trainer.args.lora_bias != "none":
        is_lost = any(
            parameter.requires_grad and "bias" in name and ".modules_to_save." not in name
            for model in models
            for name, parameter in model.named_parameters()
        )
        ranks = torch.tensor([is_lost], dtype=torch.int32, device="npu")
        torch.distributed.all_reduce(ranks)
        if ranks.item():
            raise UnsupportedError(
                f"--lora_bias {trainer.args.lora_bias} would train biases that ms-swift leaves out "
                "of the adapter and of its checkpoints. Use --lora_bias none, or --tuner_type full."
            )
    return adapted
