"""Guards the folder of one iteration, as ``megatron.training`` saves and loads it.

Megatron works out that folder deep inside its functions, so both wrappers wait for the first time
that it asks for a checkpoint's name. Every rank does, before anything is read or written.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import integrity, reading
from npu_adapter.mcore.saving.agreement import failing_together, on_first_rank
from npu_adapter.mcore.saving.replacing import INDEX_FILES
from npu_adapter.patching.in_call import bind, swapped

Method = Callable[..., Any]

_PREVIOUS = "previous_checkpoint"
_GATHERING = f"{_PREVIOUS}.part"


def _at_first_name(action: Callable[[Path, dict[str, Any]], None]) -> Any:
    from megatron.training import checkpointing

    name_of, due = checkpointing.get_checkpoint_name, [action]

    def get_checkpoint_name(*args: Any, **kwargs: Any) -> Any:
        if due:
            given = bind(name_of, args, kwargs).arguments
            due.pop()(Path(name_of(**{**given, "return_base_dir": True})), given)
        return name_of(*args, **kwargs)

    return swapped(checkpointing, get_checkpoint_name=get_checkpoint_name)


def save_checkpoint(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Formats other than torch_dist are written in place, so an old checkpoint is set aside."""
    from megatron.training import checkpointing, get_args

    folders: list[Path] = []
    requests: list[Any] = []
    schedule = checkpointing.schedule_async_save

    def make_way(folder: Path, given: dict[str, Any]) -> None:
        format = kwargs.get("ckpt_format") or get_args().ckpt_format
        in_place = not given["return_base_dir"] or format != "torch_dist"
        if on_first_rank(lambda: _set_aside(folder) if in_place else (folder / _PREVIOUS).exists()):
            folders.append(folder)

    def schedule_async_save(request: Any) -> None:
        requests.append(request)
        schedule(request)

    def finish() -> None:
        for folder in folders:
            on_first_rank(lambda: _settle(folder))  # noqa: B023

    with _at_first_name(make_way), swapped(checkpointing, schedule_async_save=schedule_async_save):
        result = original(*args, **kwargs)
    if requests:
        requests[-1].finalize_fns.append(finish)
    else:
        finish()
    return result


def _checkpoint_in(folder: Path) -> list[Path]:
    index = [folder / name for name in INDEX_FILES if (folder / name).exists()]
    return [*index, *folder.glob("*.distcp"), *folder.glob("mp_rank_*")]


def _set_aside(folder: Path) -> bool:
    previous, gathering = folder / _PREVIOUS, folder / _GATHERING
    entries = _checkpoint_in(folder)
    if previous.exists():
        # These are the remains of a save that failed.
        for entry in entries:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
    elif entries or gathering.exists():
        gathering.mkdir(exist_ok=True)
        for entry in entries:
            entry.rename(gathering / entry.name)
        gathering.rename(previous)
    return previous.exists()


def _settle(folder: Path) -> None:
    previous = folder / _PREVIOUS
    # With all layers frozen, Megatron saves no weights.
    for entry in [] if _checkpoint_in(folder) else list(previous.iterdir()):
        entry.rename(folder / entry.name)
    # In one step, so that no part of it is ever offered as a checkpoint.
    discarded = folder / f"{_PREVIOUS}.discarded"
    shutil.rmtree(discarded, ignore_errors=True)
    shutil.rmtree(previous.rename(discarded), ignore_errors=True)


def load_base_checkpoint(original: Method, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs).arguments
    group = call.get("checkpoint_group")

    def check(folder: Path, given: dict[str, Any]) -> None:
        with failing_together(group):
            _refuse_unfinished(folder)
            for file in [folder.parent / "latest_train_state.pt", folder / "train_state.pt"]:
                if file.exists():
                    integrity.check_file(file)
            if any(folder.glob("mp_rank_0*")) and not (folder / "metadata.json").exists():
                for file in _torch_format_files(call, given):
                    integrity.check_file(file)

    with _at_first_name(check), reading.collectively(group), reading.reading():
        return original(*args, **kwargs)


def _refuse_unfinished(folder: Path) -> None:
    if (folder / _PREVIOUS).exists():
        raise CheckpointError(
            f"A save over the checkpoint in {folder} did not finish. The earlier checkpoint is "
            f"whole, in {folder / _PREVIOUS}. To resume from it, put that folder in the place of "
            f"{folder.name}."
        )
    if (folder / _GATHERING).exists():
        raise CheckpointError(
            f"A save over the checkpoint in {folder} was stopped as it began. To resume, move the "
            f"contents of {folder / _GATHERING} up into {folder.name}, and remove that folder."
        )


def _torch_format_files(call: dict[str, Any], given: dict[str, Any]) -> list[Path]:
    """The files that this rank is about to read."""
    from megatron.core import parallel_state
    from megatron.training import checkpointing, get_args

    where = given["checkpoints_path"], given["iteration"], given["release"]
    if call["rank0"]:
        first = checkpointing.find_checkpoint_rank_0(*where)
        folder = checkpointing.get_checkpoint_name(*where, return_base_dir=True)
        return [Path(first or Path(folder, "mp_rank_00", "model_optim_rng.pt"))]
    model = Path(checkpointing.get_checkpoint_name(*where))
    args = call["args"] or get_args()
    if given["release"] or call.get("finetune") or args.finetune or args.no_load_optim:
        return [model]
    # The optimizer's own files are read only once the model has been overwritten.
    rank = parallel_state.get_data_parallel_rank()
    optimizer = [model.with_name(f"layer_wise_optimizer_{rank}.pt")]
    if rank == 0 or parallel_state.get_expert_data_parallel_rank() == 0:
        optimizer.append(model.with_name("distrib_optim.pt"))
    return [model, *filter(Path.exists, optimizer)]


def read_metadata(original: Method, tracker_filename: Any) -> Any:
    """Megatron ends the job with status 0 if it cannot read the number of the last iteration."""
    try:
        return original(tracker_filename)
    except (SystemExit, UnicodeDecodeError):
        raise CheckpointError(
            f"{tracker_filename} is empty or damaged. Write the number of the iteration to resume "
            "from into it."
        ) from None


def resolve_load_iteration(original: Method, load_dir: Any, **kwargs: Any) -> Any:
    """From 0.21 this file names the last iteration, and is read before any other."""
    if load_dir is not None and (tracker := Path(load_dir, "latest_train_state.pt")).exists():
        integrity.check_file(tracker)
    return original(load_dir, **kwargs)


def load_checkpoint(original: Method, *args: Any, **kwargs: Any) -> Any:
    """In the torch format, Megatron would take the weights of --ckpt-step, but the distributed
    optimizer's state and the number of the iteration from the latest checkpoint."""
    from megatron.training import checkpointing, get_args

    settings, read = get_args(), checkpointing.read_metadata
    folder = getattr(settings, bind(original, args, kwargs).arguments.get("load_arg", "load"))
    if not (folder and getattr(settings, "ckpt_step", None)):
        return original(*args, **kwargs)

    def read_chosen(tracker: Any) -> tuple[int, bool]:
        latest, release = read(tracker)
        return settings.ckpt_step if Path(tracker).parent == Path(folder) else latest, release

    with swapped(checkpointing, read_metadata=read_chosen):
        return original(*args, **kwargs)
