"""Reads what `record.py` has written."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "releases"
RELEASES = {p.parent.name: json.loads(p.read_text()) for p in sorted(FOLDER.glob("*/facts.json"))}
assert RELEASES, f"{FOLDER} holds no release"


def on_same_megatron(release, kind="core"):
    """A mark. Whether one Megatron reads what another has saved is not the adapter's promise."""
    version = RELEASES[release]["megatron"][kind]
    return pytest.mark.megatron(since=version, until=version, training=kind == "training")


@functools.cache
def saved_by(release):
    folder = Path(tempfile.mkdtemp(prefix="stored-"))
    atexit.register(shutil.rmtree, folder)
    shutil.unpack_archive(FOLDER / release / "saved.tar.xz", folder, filter="data")
    return folder
