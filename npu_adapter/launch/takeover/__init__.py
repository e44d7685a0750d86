"""Runs a command as far as its launcher, and tells which job that would have started.

Three things lead to the launcher, since scripts replace PATH and PYTHONPATH and use full paths:
a ``sitecustomize`` that knows it, programs on PATH that restore the first, and a trap in bash that
restores both. A torchrun that escapes them all refuses to start.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from npu_adapter.errors import AdapterError
from npu_adapter.launch import process
from npu_adapter.launch.takeover import logs

# After the shell has ended, for a launcher that it left in the background.
_SECONDS_FOR_THE_BACKGROUND = 60
# torchrun reads it as a list of numbers, before it starts or contacts anything.
_BRAKE = "PET_LOCAL_RANKS_FILTER", "npu-adapter plan could not take over from this launcher"

_FIND_THE_REAL_ONE = """
rest=; IFS=:; set -f
for folder in $PATH; do [ "$folder" = "$here" ] || rest=${rest:+$rest:}$folder; done
unset IFS
"""
_PYTHON = f"""{_FIND_THE_REAL_ONE}
unset BASH_ENV
export PATH="$rest" PYTHONPATH="$here${{PYTHONPATH:+:$PYTHONPATH}}"
exec "${{0##*/}}" "$@"
"""
# The log of an earlier run is not even opened, since the launcher prints nothing.
_TEE = f"""{_FIND_THE_REAL_ONE}
dd bs=1 count=1 of="$here/first.$$" 2>/dev/null
cat "$here/first.$$" - | PATH=$rest tee "$@"
"""
_ELSEWHERE = """
echo "npu-adapter: a plan does not run ${0##*/}, which would act on other machines." >&2
echo "${0##*/}" > "$here/left_out"
exit 1
"""
_ON_THIS_NODE = f"""
for word do
  case ${{word##*/}} in
    python | python3* | torchrun | megatron | npu-adapter | bash | sh | *.sh)
      case ${{word##*/}} in python*) export LOCAL_RANK=0;; esac
      export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
      exec "$@";;
  esac
  shift
done
{_ELSEWHERE}"""
_PROGRAMS = {
    _PYTHON: "python python3 python3.10 python3.11 python3.12 python3.13 torchrun megatron",
    _TEE: "tee",
    _ON_THIS_NODE: "srun mpirun mpiexec",
    _ELSEWHERE: "ssh pdsh pssh parallel-ssh clush sbatch salloc",
}
_BEFORE_EACH_COMMAND = """
_npu_adapter_first() {{
  case ${{PATH-}} in {here}:*) ;; *) export PATH={here}:${{PATH-}};; esac
  case ${{PYTHONPATH-}}: in
    {here}:*) ;;
    *) export PYTHONPATH={here}${{PYTHONPATH:+:$PYTHONPATH}};;
  esac
  case ${{LD_PRELOAD-}} in
    *{library}*) ;;
    *) export LD_PRELOAD=${{LD_PRELOAD:+$LD_PRELOAD:}}{library};;
  esac
}}
set -o functrace
trap '{{ _npu_adapter_first "$_"; }} 2>/dev/null' DEBUG
"""


class Start(NamedTuple):
    """A Python process that was stopped before its first line. `words` follow the interpreter."""

    words: list[str]
    folder: str
    environ: dict[str, str]
    prefix: str


def first_start(command: list[str], environ: Mapping[str, str], folder: str) -> Start:
    """The command and all its children are then killed, so that its later lines do not run."""
    with (
        tempfile.TemporaryDirectory(prefix="npu-adapter-") as name,
        logs.kept_in(here := Path(name)) as kept_logs,
    ):
        found, added = here / "start.json", _prepare(here, environ, kept_logs.library)
        request = f"{__name__}:_run", command, {**environ, **added}, folder
        with process.Child(*request, environ=os.environ, output=sys.stderr) as shell:
            process.wait_until(lambda: found.exists() or shell.has_ended())
            if found.exists():
                shell.freeze()  # The rest of a pipeline may still be starting.
                kept_logs.leave_finished_files()
        if not found.exists():
            raise AdapterError(_why_not(command, here, shell.messages))
        start = Start(**json.loads(found.read_text()))
    preloaded = start.environ.get("LD_PRELOAD", "").replace(kept_logs.library, "").strip(": ")
    for variable in *added, "_":
        kept = [part for part in start.environ.pop(variable, "").split(os.pathsep) if part != name]
        if variable.endswith("PATH") and any(kept):
            start.environ[variable] = os.pathsep.join(kept)
    if preloaded:
        start.environ["LD_PRELOAD"] = preloaded
    return start


def _prepare(here: Path, environ: Mapping[str, str], library: str) -> dict[str, str]:
    """Fill the folder, and return the variables that lead to it."""
    quoted = shlex.quote(str(here))
    shutil.copyfile(Path(__file__).with_name("sitecustomize.py"), here / "sitecustomize.py")
    for text, names in _PROGRAMS.items():
        for name in names.split():
            (here / name).write_text(f"#!/bin/sh\nhere={quoted}\n{text}")
            (here / name).chmod(0o700)
    own = f". {shlex.quote(environ['BASH_ENV'])}" if environ.get("BASH_ENV") else ""
    (here / "bashrc").write_text(own + _BEFORE_EACH_COMMAND.format(here=quoted, library=library))
    # This Python's commands come last, for one whose environment is not activated.
    programs = str(here), environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    return {
        "PATH": os.pathsep.join(programs),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(here), environ.get("PYTHONPATH")])),
        "LD_PRELOAD": os.pathsep.join(filter(None, [environ.get("LD_PRELOAD"), library])),
        "BASH_ENV": str(here / "bashrc"),
        _BRAKE[0]: _BRAKE[1],
    }


def _run(parent: Connection, command: list[str], environ: dict[str, str], folder: str) -> None:
    try:
        parent.send(
            process.run_with_offspring(command, environ, folder, _SECONDS_FOR_THE_BACKGROUND)
        )
    except OSError as error:
        parent.send(error.strerror)


def _why_not(command: list[str], here: Path, ends: list[int | str]) -> str:
    line = shlex.join(command[:2])
    if (here / "output").exists():
        print((here / "output").read_text(errors="replace"), end="", file=sys.stderr)
    if ends and isinstance(ends[0], str):
        return f"cannot run {command[0]!r}: {ends[0]}. Put its interpreter first."
    if (here / "left_out").exists():
        program = (here / "left_out").read_text().strip()
        return f"'{line}' starts its job through {program}. Plan the command that runs on a node."
    status = f" with status {ends[0]}" if ends and ends[0] else ""
    return (
        f"'{line}' ended{status} before it started a job; its output is above. A plan takes over "
        "at torchrun, python -m torch.distributed.run or launch, or ms-swift's megatron command. "
        "For any other launcher, give the plan the Python script and its arguments."
    )
