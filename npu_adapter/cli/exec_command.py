"""``npu-adapter exec COMMAND ARGS``"""

from __future__ import annotations

import argparse
import os
import signal
import sys

from npu_adapter.errors import SettingsError
from npu_adapter.launch import startup
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.settings import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="run on emulated NPUs")
    # One argument, so that all that follows the program stays the program's, even "--".
    parser.add_argument("job", nargs=argparse.PARSER, metavar="COMMAND", help="and its arguments")


def execute(args: argparse.Namespace) -> int:
    command = args.job[1:] if args.job[0] == "--" and args.job[1:] else args.job
    environ = _environment(args.emulate)
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        # The command takes this process's place, so its status and signals are its own.
        os.execvpe(command[0], command, environ)
    except (FileNotFoundError, ValueError):
        return _fail(127, f"there is no command {command[0]!r}. Check its name, and PATH.")
    except OSError as error:
        return _fail(
            126,
            f"cannot run {command[0]!r}: {error.strerror}. Put its interpreter first, as in "
            "'npu-adapter exec python train.py'.",
        )


def _environment(emulate: bool) -> dict[str, str]:
    environ = dict(os.environ)
    if emulate:
        environ["NPU_ADAPTER_EMULATE"] = "1"
    # A mistake in a switch is then told once, and not by every rank.
    settings = read_settings(environ, [patch.name for patch in built_in_patches()])
    if emulate and not settings.on:
        raise SettingsError("NPU_ADAPTER=0 turns the emulator off too. Unset it for --emulate.")
    if settings.emulate:
        environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if settings.on:
        folders = [*startup.__path__, environ.get("PYTHONPATH")]
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environ


def _fail(status: int, message: str) -> int:
    """The statuses are a shell's, and so cannot be taken for the command's own."""
    print(f"npu-adapter: {message}", file=sys.stderr)
    return status
