"""``--reset-attention-mask`` only changes the mask that the data loader makes. Megatron's scripts
give the middle stages of a pipeline no mask, nor any stage under
``--no-create-attention-mask-in-dataloader``, and there documents would see each other. Outside
``pretrain()`` there is no such flag, and a pipeline that lacks its mask on some stages is stopped.

Retire it when Megatron sends the documents' lengths to every stage under this flag.
"""

from npu_adapter.mcore.options.declarations import CheckArguments
from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "reset_attention_mask",
    "Keeps documents apart on pipeline stages that are given no attention mask.",
    [
        Target(
            f"megatron.core.pipeline_parallel.schedules:forward_backward_{schedule}"
            "(forward_step_func, data_iterator, model, num_microbatches, ...)",
            around(f"{__name__}.logic:run_schedule"),
            shared=True,
        )
        for schedule in (
            "no_pipelining",
            "pipelining_without_interleaving",
            "pipelining_with_interleaving",
        )
    ],
    options=[CheckArguments(f"{__name__}.logic:check_arguments")],
    feature=[f"{__name__}.logic:_read_ahead"],
    needs=["attention"],
    fix=Fix(
        [], "Under --reset-attention-mask, documents see each other on stages that get no mask."
    ),
)
