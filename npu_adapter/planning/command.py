"""Finds the Python job in a command: a script, a launcher's line, or a launch script's."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from npu_adapter.errors import AdapterError
from npu_adapter.launch import takeover
from npu_adapter.launch.takeover.sitecustomize import launcher_arguments

# torchrun's options that take no value.
_SWITCHES = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_LAUNCHERS = ("torchrun", "megatron", "npu-adapter")
# Published scripts hold such words where a path is to be filled in, and do not quote them.
_PLACEHOLDER = re.compile(r"(?<=\0)your(\0[a-z]+){1,4}\0(path|dir)(?=\0)")


class Job(NamedTuple):
    """`program` is a file, or with `is_module` a module. `ranks` is what its launcher starts,
    and 0 if that depends on the node."""

    program: str
    arguments: list[str]
    is_module: bool = False
    ranks: int = 1
    ranks_per_node: int = 1


def enter(command: list[str]) -> Job:
    """Return the command's job, and give this process that job's folder, variables and path."""
    program, *arguments = command
    if _is_python_script(program):
        return Job(program, arguments)
    if (
        not shutil.which(program)
        and not Path(sys.executable).with_name(Path(program).name).is_file()
    ):
        raise AdapterError(
            f"there is no file {program!r}, and no such command. Give the path of a Python "
            "script, or a command such as 'bash train.sh'."
        )
    environ = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}
    if Path(program).name.startswith("python"):
        environ["LOCAL_RANK"] = "0"  # Whatever it runs is the job.
    elif Path(program).name not in _LAUNCHERS:
        say(
            f"running '{shlex.join(command[:2])}' as far as its launcher. Its commands before "
            "that do run, and the later ones do not."
        )
    job, start = _follow(command, environ, os.getcwd())
    _adopt(start)
    if not job.is_module and not os.path.isfile(job.program):
        raise AdapterError(
            f"the launcher is given {job.program!r}, and {start.folder} has no such file. Start "
            "the plan in the folder in which you start the job."
        )
    say(f"planning {job.program}, with the {len(job.arguments)} arguments that it is given.")
    return job._replace(arguments=_with_whole_placeholders(job.arguments))


def _is_python_script(path: str) -> bool:
    if not os.path.isfile(path) or Path(path).name in _LAUNCHERS:
        return False
    with open(path, "rb") as file:
        return file.read(4) != b"\x7fELF"


def _follow(command: list[str], environ: dict[str, str], folder: str) -> tuple[Job, takeover.Start]:
    start = takeover.first_start(command, environ, folder)
    if (given := launcher_arguments(start.words)) is None:
        return _job_of(start.words), start
    options, words = _split_options(given)
    if not words:
        raise AdapterError(f"the launcher is given no script: {shlex.join(given)}")
    if "no-python" in options:
        job, start = _follow(words, {**start.environ, "LOCAL_RANK": "0"}, start.folder)
    else:
        job = _job_of(["-m"] * ("module" in options) + words)
        launcher = start.words[-len(given) - 1]
        if launcher.endswith((".launch", "/launch.py")) and "use-env" not in options:
            job.arguments.insert(0, "--local-rank=0")
    counts = [
        next((v for k, v in options.items() if name.startswith(k)), None)
        or start.environ.get(f"PET_{name.upper().replace('-', '_')}", "1")
        for name in ("nnodes", "nproc-per-node")
    ]
    nodes, per_node = (count.rpartition(":")[2] for count in counts)
    if not (nodes.isdecimal() and per_node.isdecimal()):
        return job._replace(ranks=0), start
    return job._replace(ranks=int(nodes) * int(per_node), ranks_per_node=int(per_node)), start


def _split_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """A launcher's own options, which may be abbreviated, and the rest."""
    options, words = {}, list(words)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, is_joined, value = word.partition("=")
        name = "module" if name == "-m" else name.lstrip("-").replace("_", "-")
        if switches := [
            s for s in _SWITCHES if s.startswith(name) and word.startswith(("--", "-m"))
        ]:
            options[switches[0]] = ""
        elif word.startswith("--"):
            options[name] = value if is_joined or not words else words.pop(0)
        elif len(word) == 2:
            del words[:1]
    return options, words


def _job_of(words: list[str]) -> Job:
    """`words` follow the interpreter. The adapter's own ``run`` is what a plan does anyway."""
    if words[:3] == ["-m", "npu_adapter", "run"]:
        words = ["npu-adapter", *words[2:]]
    if Path(words[0]).name == "npu-adapter" and words[1:2] == ["run"]:
        words = words[2:]
        while words[0].startswith("--"):
            del words[: 2 if words[0] == "--ranks" else 1]
    if words[0] == "-m":
        return Job(words[1], words[2:], is_module=True)
    return Job(words[0], words[1:])


def _adopt(start: takeover.Start) -> None:
    if not os.path.samefile(start.prefix, sys.prefix):
        say(f"the job's Python is in {start.prefix}. The plan uses the packages of {sys.prefix}.")
    os.chdir(start.folder)
    os.environ.clear()
    os.environ.update(start.environ)
    # It names the cards of one real node, and a plan lays out its own.
    os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    folders = filter(None, start.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[1:1] = map(os.path.abspath, folders)


def _with_whole_placeholders(arguments: list[str]) -> list[str]:
    line = "\0".join(["", *arguments, ""])
    return _PLACEHOLDER.sub(lambda found: found[0].replace("\0", "_"), line).split("\0")[1:-1]


def say(news: str) -> None:
    print(f"npu-adapter: {news}", file=sys.stderr, flush=True)
