"""Makes all that ``megatron.training`` writes for one iteration a single draft.

Megatron works out the folder deep inside ``save_checkpoint``, so the draft is made when it first
asks for a checkpoint's name, as every rank does before anything is written. It takes effect when
the first rank is about to write the tracker: after that Megatron may delete an older iteration.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from npu_adapter.mcore.saving.drafts import Draft
from npu_adapter.patches.fixes.checkpoint_save import replacing
from npu_adapter.patching import Original, Overlay, bind, swapped

_TRACKER = "latest_checkpointed_iteration.txt"
_SHARD = ("tensor_rank", "pipeline_rank", "expert_rank")


class _Save:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._has_begun = False
        self.draft: Draft | None = None
        # Trackers beside the iterations' folders, which follow once the draft has taken effect.
        self._trackers: list[Path] = []
        self._reports: list[Callable[[], None]] = []

    @contextmanager
    def redirected(self) -> Iterator[None]:
        module = self._module
        replaced: dict[str, Any] = {
            "open": functools.partial(self._open, open),
            "torch": Overlay(module.torch, save=functools.partial(_save_whole, module.torch.save)),
        }
        wrappers: dict[str, Original] = {
            "get_checkpoint_name": self._checkpoint_name,
            "get_checkpoint_train_state_filename": self._train_state_name,
            "open_file": self._open,
        }
        for name, logic in wrappers.items():
            if hasattr(module, name):
                replaced[name] = functools.partial(logic, getattr(module, name))
        if storage := getattr(module, "maybe_msc", None):
            opener = functools.partial(self._open, storage.open)
            replaced["maybe_msc"] = Overlay(storage, open=opener)
        if wandb := getattr(module, "wandb_utils", None):
            report = functools.partial(self._report, wandb.on_save_checkpoint_success)
            replaced["wandb_utils"] = Overlay(wandb, on_save_checkpoint_success=report)
        with swapped(module, **replaced):
            yield

    def _checkpoint_name(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        name = original(*args, **kwargs)
        if not self._has_begun:
            self._has_begun, given = True, bind(original, args, kwargs).arguments
            folder = original(**{**given, "return_base_dir": True})
            if "://" not in str(folder):
                # A converter saves one shard in each call.
                is_whole = all(given[key] is None for key in _SHARD) and _world_size() > 1
                self.draft = Draft(folder, has_every_shard=is_whole)
        if self.draft and self.draft.is_open():
            return _moved(name, self.draft.folder, self.draft.path)
        return name

    def _train_state_name(self, original: Original, folder: Any, prefix: Any = None) -> Any:
        name = original(folder, prefix)
        if prefix is None or not (self.draft and self.draft.is_open()):
            return name
        self._trackers.append(Path(name).resolve())
        return str(self._beside(self._trackers[-1]))

    def _beside(self, file: Path) -> Path:
        return file.with_name(f".{file.name}.{self.draft and self.draft.name}")

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        if self.draft and mode == "w" and Path(file).name == _TRACKER:
            return self._new_tracker(self.draft, Path(file).resolve())
        return original(file, mode, *args, **kw)

    @contextmanager
    def _new_tracker(self, draft: Draft, tracker: Path) -> Iterator[Any]:
        with open(self._beside(tracker), "w", encoding="utf-8") as stream:
            yield stream
        if not dist.is_initialized() or dist.get_rank() == 0:
            draft.commit()
        for file in (*self._trackers, tracker):
            if (new := self._beside(file)).exists():
                with new.open("rb") as written:
                    os.fsync(written.fileno())
                new.replace(file)

    def _report(self, original: Original, name: Any, *args: Any, **kwargs: Any) -> None:
        """Weights & Biases refers to the checkpoint by its path, which must exist."""
        if self.draft:
            name = _moved(name, self.draft.path, self.draft.folder)
        self._reports.append(functools.partial(original, name, *args, **kwargs))

    def run(self, function: Original, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as on_failure, self.redirected():
            on_failure.callback(lambda: self.draft.release() if self.draft else None)
            result = function(*args, **kwargs)
            on_failure.pop_all()
        return result

    def finish(self) -> None:
        if self.draft:
            replacing.finish_draft(self.draft)
        for report in self._reports:
            report()


def _save_whole(original: Original, state: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    """Context-parallel ranks hold the same shard, and each of them writes its file, at once."""
    if not dist.is_initialized() or not isinstance(file, str | os.PathLike):
        original(state, file, *args, **kwargs)
        return
    own = Path(file).with_name(f"{Path(file).name}.rank{dist.get_rank()}")
    original(state, own, *args, **kwargs)
    own.replace(file)


def _moved(name: Any, source: Path, destination: Path) -> Any:
    path = Path(os.path.abspath(name))
    return str(destination / path.relative_to(source)) if path.is_relative_to(source) else name


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def save_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    _wait_for_what_would_end_later(checkpointing)
    save, schedule = _Save(checkpointing), checkpointing.schedule_async_save
    requests: list[Any] = []

    def schedule_async_save(request: Any) -> None:
        request.finalize_fns[:] = [functools.partial(save.run, f) for f in request.finalize_fns]
        requests.append(request)
        schedule(request)

    with swapped(checkpointing, schedule_async_save=schedule_async_save):
        result = save.run(original, *args, **kwargs)
    if requests:
        requests[-1].finalize_fns.append(save.finish)
    else:
        save.finish()
    return result


def _wait_for_what_would_end_later(checkpointing: Any) -> None:
    """An asynchronous save that ends after a synchronous one would turn the tracker back."""
    from megatron.training import async_utils, get_args

    queue = async_utils._async_calls_queue
    if queue is not None and queue.get_num_unfinalized_calls():
        reads_config = hasattr(checkpointing, "_resolve_load_iteration")
        settings = checkpointing.get_run_config().checkpoint if reads_config else get_args()
        if not settings.async_save:
            queue.maybe_finalize_async_calls(blocking=True)


def cleanup_old_non_persistent_checkpoint(
    original: Original, save_dir: Any, leave_ckpt_num: int = 1, do_async: bool = False
) -> None:
    """Megatron keeps the folders with the highest numbers, although their saves may not have
    ended, and deletes the one that the tracker names."""
    tracker = Path(save_dir, _TRACKER)
    if tracker.is_file() and (tracked := tracker.read_text(encoding="utf-8").strip()).isdigit():
        numbers = (folder.name.removeprefix("iter_") for folder in Path(save_dir).glob("iter_*"))
        leave_ckpt_num += sum(int(number) > int(tracked) for number in numbers if number.isdigit())
    original(save_dir, leave_ckpt_num, do_async)
