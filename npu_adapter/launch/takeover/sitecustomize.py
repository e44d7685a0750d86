"""Stops a Python process that is a launcher or a training job, and writes down how it was started.

It runs from a copy, in any Python that a launch script uses, so it imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
# A rank that no launcher of torch's starts is known by these, or by LOCAL_RANK.
_TRAINING_FLAGS = {"--train-iters", "--train-samples"}


def program_and_arguments(words: list[str]) -> list[str]:
    """Drop the interpreter's own options. What is left begins with -m, -c or a script."""
    words = list(words)
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        letters = "" if word.startswith("--") else word[1:].lstrip("bBdEiIOPqRsSuvx")
        if letters[:1] in ("m", "c"):
            return [f"-{letters[0]}", *filter(None, [letters[1:]]), *words]
        if letters in ("W", "X") or word == "--check-hash-based-pycs":
            del words[:1]
    return words


def launcher_arguments(words: list[str]) -> list[str] | None:
    """What follows the name of one of torch's launchers. None for any other program."""
    if words[0] == "-m" and words[1] in _LAUNCHERS:
        return words[2:]
    as_module = words[0][: -len(".py")].replace(os.sep, ".")
    is_launcher = os.path.basename(words[0]) == "torchrun" or as_module.endswith(_LAUNCHERS)
    return words[1:] if is_launcher else None


def _is_job(words: list[str]) -> bool:
    if launcher_arguments(words) is not None or "/swift/cli/_megatron/" in words[0]:
        return True
    if words[0] in ("-c", "-") or "exec" in words[1:3] or os.path.basename(words[0]) == "megatron":
        return False
    flags = {word.partition("=")[0] for word in words}
    return bool(flags & _TRAINING_FLAGS) or "LOCAL_RANK" in os.environ


def _hand_over(words: list[str], here: str) -> None:
    import json
    import time

    start = {"words": words, "folder": os.getcwd(), "environ": {**os.environ}, "prefix": sys.prefix}
    draft = os.path.join(here, f"start.{os.getpid()}")
    with open(draft, "w") as file:
        json.dump(start, file)
    os.replace(draft, os.path.join(here, "start.json"))
    # Its shell would go on if it ended. The plan kills both, unless this one has left the group.
    while os.path.isdir(here):
        time.sleep(0.1)
    os._exit(1)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    with open("/proc/self/cmdline", "rb") as file:
        words = program_and_arguments([os.fsdecode(w) for w in file.read().split(b"\0")[1:-1]])
    if words and _is_job(words):
        _hand_over(words, here)
    if words and os.path.basename(words[0]) == "megatron":
        # ms-swift's command only reads its config file and calls a launcher. It needs no card, and
        # what it prints would replace a log.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        output = os.open(os.path.join(here, "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in 1, 2:
            os.dup(stream)
            os.dup2(output, stream)
    _give_way(here)


def _give_way(here: str) -> None:
    """Run the sitecustomize that this one hides."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    later = sys.path[[os.path.abspath(folder) for folder in sys.path].index(here) + 1 :]
    hidden = PathFinder.find_spec("sitecustomize", later)
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _start()
