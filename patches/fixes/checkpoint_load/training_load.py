"""Checks the folder of one iteration, as ``megatron.training`` loads it.

Megatron works out that folder deep inside its functions, so the check waits for the first time that
it asks for a checkpoint's name. Every rank does, before anything is read.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import drafts, integrity, origin, reading
from npu_adapter.patching import Original, bind, swapped

# Where earlier versions set a checkpoint aside while they saved over it.
_SET_ASIDE = ("previous_checkpoint", "previous_checkpoint.part")


def _at_first_name(action: Callable[[Path, dict[str, Any]], None]) -> Any:
    from megatron.training import checkpointing

    name_of, due = checkpointing.get_checkpoint_name, [action]

    def get_checkpoint_name(*args: Any, **kwargs: Any) -> Any:
        if due:
            given = bind(name_of, args, kwargs).arguments
            due.pop()(Path(name_of(**{**given, "return_base_dir": True})), given)
        return name_of(*args, **kwargs)

    return swapped(checkpointing, get_checkpoint_name=get_checkpoint_name)


def load_base_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs).arguments
    group = call.get("checkpoint_group")
    folders: list[Path] = []

    def check(folder: Path, given: dict[str, Any]) -> None:
        folders.append(folder)
        with failing_together(group):
            drafts.recover(folder)
            try:
                files = _check_files(folder, call, given)
            except CheckpointError as error:
                raise _with_what_was_set_aside(error, folder) from None
        origin.check_stamps(files, group)

    with _at_first_name(check), reading.collectively(group), reading.reading():
        state, *_ = result = original(*args, **kwargs)
    for folder in folders if "checkpoint" in call else ():  # From 0.21.
        origin.check_train_state(folder / "train_state.pt", (state or {}).get("iteration"))
    return result


def _check_files(folder: Path, call: dict[str, Any], given: dict[str, Any]) -> list[Path]:
    """Return this rank's files of the torch format. The others are checked as they are read."""
    for file in [folder.parent / "latest_train_state.pt", folder / "train_state.pt"]:
        if file.exists():
            integrity.check_file(file)
    files, is_set_aside = [], any((folder / name).exists() for name in _SET_ASIDE)
    if any(folder.glob("mp_rank_0*")) and not (folder / "metadata.json").exists():
        files = _torch_format_files(call, given)
    elif is_set_aside and not (folder / ".metadata").exists():
        raise CheckpointError(f"{folder / '.metadata'} is missing.")
    for file in files:
        integrity.check_file(file)
    return files


def _with_what_was_set_aside(error: CheckpointError, folder: Path) -> CheckpointError:
    previous, part = (folder / name for name in _SET_ASIDE)
    if previous.exists():
        advice = f"is whole, in {previous}. To resume from it, put it in the place of {folder.name}"
    elif part.exists():
        advice = f"is partly in {part}. To resume from it, move those files up into {folder.name}"
    else:
        return error
    return CheckpointError(
        f"A save over the checkpoint in {folder} did not finish. The earlier checkpoint {advice}. "
        f"The fault of the later one: {error}"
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
    optimizer = []
    # Files that this job does not read may be left from an earlier save.
    if getattr(args, "use_layer_wise_distributed_optimizer", False):
        optimizer.append(model.with_name(f"layer_wise_optimizer_{rank}.pt"))
    is_first = rank == 0 or parallel_state.get_expert_data_parallel_rank() == 0
    if is_first and getattr(args, "use_distributed_optimizer", True):
        optimizer.append(model.with_name("distrib_optim.pt"))
    return [model, *filter(Path.exists, optimizer)]


def read_metadata(original: Original, tracker_filename: Any) -> Any:
    """Megatron ends the job with status 0 if it cannot read the number of the last iteration."""
    try:
        return original(tracker_filename)
    except (SystemExit, UnicodeDecodeError):
        raise CheckpointError(
            f"{tracker_filename} is empty or damaged. Write the number of the iteration to resume "
            "from into it."
        ) from None


def resolve_load_iteration(original: Original, load_dir: Any, **kwargs: Any) -> Any:
    """From 0.21 this file names the last iteration, and is read before any other."""
    if load_dir is not None and (tracker := Path(load_dir, "latest_train_state.pt")).exists():
        integrity.check_file(tracker)
    return original(load_dir, **kwargs)


def load_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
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
