"""Fits an ms-swift job to a plan: no weights, no logs, and its largest micro-batch throughout."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.in_call import Original, bind
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, returning
from npu_adapter.planning.steps import MOST_STEPS

_TRAINER = "swift.megatron.trainers.base:BaseMegatronTrainer"
_MOST_SAMPLES = 2**21
_FOR_A_PLAN: dict[str, Any] = {
    "add_version": False,
    "async_save": False,
    "check_model": False,
    "dataloader_num_workers": 0,
    "dataloader_multiprocessing_context": "fork",
    "load_from_cache_file": True,
    "report_to": [],
    "use_cpu_initialization": False,
}
# Each of these reads weights, or values that depend on them.
_LEFT_OUT = (
    f"{_TRAINER}._initialize_embedding",
    "swift.megatron.trainers.rlhf_mixin:load_mcore_checkpoint",
    *(f"{_TRAINER}.{name}" for name in ("_load_checkpoint", "_aggregated_metrics")),
)


def install(scratch: str, tell: Callable[[str], None]) -> None:
    arguments = "swift.megatron.arguments.megatron_base_args:MegatronBaseArguments"
    wraps = {
        **dict.fromkeys(_LEFT_OUT, returning(None)),
        f"{arguments}.__post_init__": around(f"{__name__}:_arguments"),
        "swift.utils.hub_utils:safe_snapshot_download": around(f"{__name__}:_without_weights"),
        "swift.megatron.model.utils:get_mcore_model": around(f"{__name__}:_never_loaded"),
        f"{_TRAINER}.train": around(f"{__name__}:_train"),
        f"{_TRAINER}._create_dataloader": around(f"{__name__}:_load_the_largest", tell),
        # Arrow maps its files in native code, which would not find the copies of a plan.
        **{
            f"swift.dataset.{module}:get_cache_dir": returning(scratch)
            for module in ("loader", "utils", "preprocessor.core")
        },
        # No rank 0 runs beside a later stage, so each packs for itself.
        "swift.dataset.packing:is_master": returning(True),
        "swift.dataset.packing:is_dist": returning(False),
    }
    targets = [Target(path, wrap, shared=True) for path, wrap in wraps.items()]
    activate().register(Patch("plan_ms_swift", "Runs ms-swift on shapes alone.", targets))


def _arguments(original: Original, args: Any) -> None:
    vars(args).update(copy.deepcopy(_FOR_A_PLAN))
    if getattr(args, "rlhf_type", None) in ("grpo", "gkd"):
        raise AdapterError(
            f"--rlhf_type {args.rlhf_type} trains on what a model generates, and a plan has no "
            "weights to generate with. Plan 'megatron sft' on samples of the same length."
        )
    original(args)


def _without_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["download_model"] = False
    return original(*call.args, **call.kwargs)


def _never_loaded(original: Original, *args: Any, **kwargs: Any) -> Any:
    models = original(*args, **kwargs)
    models[0].config.bridge.load_weights = lambda *args, **kwargs: None
    return models


def _train(original: Original, trainer: Any, train_dataset: Any, val_dataset: Any) -> None:
    trainer.callbacks = []  # They log, evaluate and save.
    trainer.args.train_iters, trainer.real_iters = MOST_STEPS + 1, trainer.args.train_iters
    original(trainer, train_dataset, None)


def _load_the_largest(
    original: Original, tell: Callable[[str], None], trainer: Any, dataset: Any, sampler: Any
) -> Any:
    """Samples differ in length, and the few that a plan runs would miss the job's peak."""
    args = trainer.args
    if not hasattr(trainer, "largest_batch"):  # Each virtual stage has a loader.
        lengths = _lengths(dataset)
        if lengths is None:
            tell("the samples' lengths are not known beforehand, so the first ones are planned")
            return original(trainer, dataset, sampler)

        def tokens(batch: list[int]) -> int:
            each = [lengths[index] for index in batch]
            return sum(each) if args.padding_free else max(each) * len(each)

        trainer.largest_batch = max(_batches(sampler, args, trainer.real_iters), key=tokens)
        count = tokens(trainer.largest_batch)
        tell(f"the job's largest micro-batch has {count:,} tokens")
        # The schedule is told it, and the plan's tokens a second follow from that.
        args.seq_length = -(-count // args.micro_batch_size)
    # What is built once meets the job's own first micro-batch. Simulated stages need one shape.
    first = [next(iter(sampler))] if args.pipeline_model_parallel_size == 1 else []
    return original(
        trainer, dataset, itertools.chain(first, itertools.repeat(trainer.largest_batch))
    )


def _lengths(dataset: Any) -> list[int] | None:
    if hasattr(dataset, "packed_length"):
        return dataset.packed_length
    table = getattr(dataset, "dataset", dataset)
    if "lengths" not in getattr(table, "column_names", ()):
        return None
    return [sum(each) if isinstance(each, list) else each for each in table["lengths"]]


def _batches(sampler: Any, args: Any, steps: int) -> Iterator[list[int]]:
    """The micro-batches of all data-parallel ranks, over the whole job."""
    replicas = sampler.data_parallel_size
    if len(sampler) < replicas * args.micro_batch_size:
        raise AdapterError(
            f"the dataset has {len(sampler)} samples, too few to give each of {replicas} "
            "data-parallel ranks a micro-batch. Give more data, or fewer ranks."
        )
    most = _MOST_SAMPLES // (replicas * args.micro_batch_size)
    count = max(1, min(steps * args.num_microbatches, most))
    for rank in range(replicas):
        own = copy.copy(sampler)
        own.data_parallel_rank = rank
        yield from itertools.islice(itertools.chain.from_iterable(itertools.repeat(own)), count)
