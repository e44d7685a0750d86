"""LlamaFactory's route through mcore_adapter never reads `finetuning_type`, whose default is
`lora`, and trains every weight. This adds mcore_adapter's own LoRA to the stage `sft`, and refuses
what that cannot do.

Retire it when LlamaFactory's mca workflow reads `finetuning_type`.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

_WORKFLOW = "llamafactory.train.mca.workflow"
_STAGE = "(model_args, data_args, training_args, finetuning_args, ...)"

PATCH = Patch(
    "llamafactory_lora",
    "Trains LoRA where LlamaFactory's file asks for it.",
    [
        *(
            Target(f"{_WORKFLOW}:run_{stage}{_STAGE}", around(f"{__name__}:if_supported"))
            for stage in ("pt", "sft", "dpo")
        ),
        Target(
            f"{_WORKFLOW}:_freeze_model_parameters(model, finetuning_args)",
            around(f"{__name__}:with_adapters"),
        ),
    ],
    framework=Framework("llamafactory.train.mca", "llamafactory", oldest="0.9", newest="0.9"),
    needs=["mcore_adapter"],
    fix=Fix([], "Every weight trains, whatever `finetuning_type` says."),
)

_NOT_WITH_LORA = (
    "additional_target",
    "adapter_name_or_path",
    "freeze_language_model",
    "loraplus_lr_ratio",
    "pissa_init",
    "save_hf_model",
    "use_dora",
    "use_llama_pro",
    "use_rslora",
    "virtual_pipeline_model_parallel_size",
)


def if_supported(
    original: Original, model: Any, data: Any, run: Any, tuning: Any, *rest: Any
) -> Any:
    if tuning.finetuning_type == "full":
        return original(model, data, run, tuning, *rest)
    if (tuning.finetuning_type, tuning.stage) != ("lora", "sft"):
        raise UnsupportedError(
            f"With USE_MCA=1, the stage {tuning.stage} has no finetuning_type "
            f"{tuning.finetuning_type}. Set finetuning_type: full; lora needs stage: sft."
        )
    settings = vars(model) | vars(run) | vars(tuning)
    refused = [name for name in _NOT_WITH_LORA if settings.get(name)]
    if tuning.lora_target != ["all"]:
        refused.append("lora_target")
    if refused:
        raise UnsupportedError(
            f"mcore_adapter's LoRA does not support {', '.join(refused)}. Remove that from the "
            "job, or set finetuning_type: full."
        )
    return original(model, data, run, tuning, *rest)


def with_adapters(original: Original, chunks: Any, tuning: Any) -> None:
    original(chunks, tuning)
    if tuning.finetuning_type != "lora":
        return
    peft, adapters = import_module("peft"), import_module("mcore_adapter.adapters")
    (model,) = chunks.models
    adapters.apply_megatron_lora()
    adapters.set_linear_is_expert(model)
    model.enable_input_require_grads()
    config = peft.LoraConfig(
        r=tuning.lora_rank,
        lora_alpha=tuning.lora_alpha,
        lora_dropout=tuning.lora_dropout,
        target_modules=sorted(adapters.find_all_linear_modules(model)),
    )
    chunks.models[0] = peft.get_peft_model(model, config)
    # As LlamaFactory keeps adapters on its other routes.
    for parameter in chunks.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
