"""Fits a Megatron job to a plan: few steps, few micro-batches, even experts and no files."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator import shapes
from npu_adapter.errors import AdapterError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.in_call import Original
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.planning.advice import Settings
from npu_adapter.planning.steps import MOST_STEPS, Steps

_MOST_LAYERS = 1024
_NO_FILES = (
    "load",
    "save",
    "pretrained_checkpoint",
    "save_interval",
    "non_persistent_save_interval",
    "tensorboard_dir",
    "wandb_project",
)
_NO_SCHEDULE = (
    "train_samples",
    "rampup_batch_size",
    "lr_decay_iters",
    "lr_decay_samples",
    "lr_warmup_fraction",
    "exit_interval",
    "exit_duration_in_mins",
)
_FOR_A_PLAN: dict[str, Any] = {
    **dict.fromkeys((*_NO_FILES, *_NO_SCHEDULE)),
    "iterations_to_skip": [],
    "train_iters": MOST_STEPS + 1,
    "lr_warmup_iters": 0,
    "lr_warmup_samples": 0,
    "lr_decay_style": "constant",
    "eval_iters": 0,
    "num_workers": 0,
    "async_save": False,
    "use_checkpoint_args": False,
    "exit_on_missing_checkpoint": False,
    "enable_one_logger": False,
    "profile": False,
    # It would build the whole model in host memory.
    "use_cpu_initialization": None,
}
_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)
_REDUCERS = (
    "core.distributed.distributed_data_parallel:DistributedDataParallel.finish_grad_sync",
    "core.distributed.distributed_data_parallel:DistributedDataParallel.scale_gradients",
    "core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync",
)
_UNEVEN = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_STEPPERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")


def install(steps: Steps, scratch: str) -> None:
    def target(path: str, logic: Original) -> Target:
        def wrap(original: Any) -> Any:
            return functools.wraps(original)(lambda *args, **kw: logic(original, *args, **kw))

        return Target(f"megatron.{path}", wrap, shared=True)

    schedule, step = functools.partial(_schedule, steps), functools.partial(_step, steps)
    targets = [
        target("training.arguments:validate_args", functools.partial(_arguments, steps, scratch)),
        target("core.transformer.moe.router:TopKRouter.routing", route_evenly),
        target("core.dist_checkpointing.serialization:save", lambda *args, **kwargs: None),
        target("core.dist_checkpointing.serialization:load", _load_nothing),
        *(target(f"core.pipeline_parallel.schedules:{name}", schedule) for name in _SCHEDULES),
        *(target(f"core.optimizer.optimizer:{name}.step", step) for name in _STEPPERS),
        *(target(path, steps.once_a_step) for path in _REDUCERS),
        target("core.optimizer:get_megatron_optimizer", _build_optimizer),
        target("core.transformer.transformer_config:TransformerConfig.__post_init__", _configure),
        Target("safetensors.torch:save_file", lambda original: lambda *args, **kwargs: None),
    ]
    activate().undo("step_audit")  # It judges values, and a plan has none.
    activate().register(Patch("plan", "Runs the job on shapes alone.", targets))


def _arguments(
    steps: Steps, scratch: str, original: Original, args: Any, *more: Any, **kwargs: Any
) -> Any:
    steps.layout["arguments"] = {
        "flags": "megatron",
        "expert_tensor": getattr(args, "expert_tensor_parallel_size", None),
        "optimizer_on_host": any(map(vars(args).get, ("swap_optimizer", "optimizer_cpu_offload"))),
    }
    vars(args).update({name: value for name, value in _FOR_A_PLAN.items() if hasattr(args, name)})
    # Rank 0 builds the dataset's indices there, and the later stages read them.
    args.data_cache_path = scratch
    return original(args, *more, **kwargs)


def _configure(original: Original, config: Any) -> None:
    if config.num_layers > _MOST_LAYERS:
        raise AdapterError(
            f"the model has {config.num_layers} layers, and a plan at most {_MOST_LAYERS}. "
            "Check --num-layers."
        )
    original(config)


def _build_optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    with shapes.UnwrittenHostMemory():
        return original(*args, **kwargs)


def _step(steps: Steps, original: Original, *args: Any, **kwargs: Any) -> Any:
    with shapes.UnwrittenHostMemory():
        return steps.around_step(original, *args, **kwargs)


def _schedule(steps: Steps, original: Original, **call: Any) -> Any:
    from megatron.core import parallel_state
    from megatron.core.utils import get_model_config

    chunks = call["model"] if isinstance(call["model"], list) else [call["model"]]
    stages = torch.distributed.get_process_group_ranks(
        parallel_state.get_pipeline_model_parallel_group()
    )
    if len(chunks) > 1:
        unit = get_model_config(chunks[0]).microbatch_group_size_per_vp_stage or len(stages)
        enough = 3 * unit
    else:
        # This stage's micro-batches in flight, and one more that finds their gradients there.
        unit, enough = 1, len(stages) - parallel_state.get_pipeline_model_parallel_rank() + 1
    asked = call["num_microbatches"]
    replicas = parallel_state.get_data_parallel_world_size()
    steps.layout.update(
        stage_ranks=stages,
        virtual_stages=len(chunks),
        micro_batches=asked,
        tokens=asked * call["micro_batch_size"] * call["seq_length"] * replicas,
        overlaps_data_parallel=bool(
            getattr(getattr(chunks[0], "ddp_config", None), "overlap_grad_reduce", False)
        ),
    )
    steps.layout["job"] = _describe(chunks, call, steps.layout.get("arguments", {}))
    with steps.in_schedule(min(asked, enough), unit) as count:
        return original(**{**call, "num_microbatches": count})


def _describe(chunks: list[Any], call: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """What the estimate and `advice` need to know of the model and its layout."""
    from megatron.core.utils import get_model_config

    config = get_model_config(chunks[0])
    if not hasattr(config, "num_layers"):  # A script's own model may be no transformer.
        return {}
    recomputed = float(config.recompute_granularity == "full")
    if recomputed and config.recompute_method == "block":
        parts = config.pipeline_model_parallel_size * len(chunks)
        recomputed = min(1.0, config.recompute_num_layers * parts / config.num_layers)
    distribution = getattr(chunks[0], "ddp_config", None)
    settings = Settings(
        ranks=torch.distributed.get_world_size(),
        micro_batch=call["micro_batch_size"],
        tensor=config.tensor_model_parallel_size,
        pipeline=config.pipeline_model_parallel_size,
        context=config.context_parallel_size,
        expert=config.expert_model_parallel_size,
        sequence_parallel=config.sequence_parallel,
        distributed_optimizer=getattr(distribution, "use_distributed_optimizer", False),
        optimizer_on_host=arguments.get("optimizer_on_host", False),
        recomputed=recomputed,
    )
    named = [item for chunk in chunks for item in chunk.named_parameters()]
    of_experts = sum(parameter.numel() for name, parameter in named if ".experts." in name)
    is_swift = "swift.megatron" in sys.modules
    return {
        "settings": settings._asdict(),
        # Whose command line sets all this. A script with its own has none.
        "flags": "ms-swift" if is_swift else arguments.get("flags"),
        "batch": round(call["num_microbatches"] * settings.micro_batch * settings.replicas),
        "tokens": call["seq_length"],
        "layers": config.num_layers,
        "key_heads": config.num_query_groups,
        "experts": config.num_moe_experts,
        "expert_share": of_experts / max(1, sum(parameter.numel() for _, parameter in named)),
        # None if it follows the other layers'.
        "expert_tensor": arguments.get("expert_tensor", config.expert_tensor_parallel_size),
        "virtual_stages": len(chunks),
        "even_stages": len(chunks) == 1 and not any(getattr(config, n, None) for n in _UNEVEN),
    }


def route_evenly(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    probabilities, routing_map = original(router, *args, **kwargs)
    shapes.write(routing_map, _even_routes(*routing_map.shape, router.topk))
    return probabilities, routing_map


@functools.lru_cache(maxsize=4)
def _even_routes(tokens: int, experts: int, chosen: int) -> Tensor:
    turns = torch.arange(tokens * chosen, device="cpu").view(tokens, chosen) % experts
    return torch.zeros(tokens, experts, dtype=torch.bool, device="cpu").scatter_(1, turns, True)


def _load_nothing(original: Original, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

    def held(entry: Any) -> Any:
        if isinstance(entry, LocalNonpersistentObject):
            return entry.unwrap()
        return entry.data if isinstance(entry, ShardedBase) else entry

    return dict_list_map_outplace(held, sharded_state_dict)
