"""A record on disk: for each rank a JSON manifest, and for each step a file of plain arrays.

A step holds fields. A field is a row of values for each of some addresses, which stand for tokens
or for elements of parameters. Nothing in a record is pickled, and no name in it is a path.
"""

from __future__ import annotations

import functools
import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_adapter.errors import AdapterError

FORMAT, VERSION = "npu-adapter record", 1
_INDEX = "index"


class Field(NamedTuple):
    at: np.ndarray
    values: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable[Field]) -> Field:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def unique(self) -> Field:
        """Sorted, with the first row for each address."""
        at, first = np.unique(self.at, return_index=True)
        return Field(at, self.values[first])

    def summed(self) -> Field:
        at, rows = np.unique(self.at, return_inverse=True)
        values = np.zeros((len(at), *self.values.shape[1:]))
        np.add.at(values, rows, self.values)
        return Field(at, values)

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In a sorted field: whether each address is there, and the values of those that are."""
        if not len(self.at):
            return np.zeros(len(wanted), bool), self.values
        rows = np.searchsorted(self.at, wanted).clip(max=len(self.at) - 1)
        found = self.at[rows] == wanted
        return found, self.values[rows[found]]


NOTHING = Field(np.zeros(0, np.int64), np.zeros((0, 1)))


class Writer:
    def __init__(self, folder: str, rank: int) -> None:
        self._folder, self._rank = Path(folder), rank
        self._digests: list[str] = []

    def add_step(self, about: dict[str, Any], facts: Any, fields: Mapping[str, Field]) -> None:
        """The manifest follows the step, so a job that dies leaves its earlier steps readable."""
        # Most fields are about the same tokens, whose addresses are stored once.
        addresses = {name: f"at {_hash(field.at.tobytes())[:16]}" for name, field in fields.items()}
        index = json.dumps({"facts": facts, "addresses": addresses}).encode()
        arrays: dict[str, Any] = {_INDEX: np.frombuffer(index, np.uint8)}
        for name, field in fields.items():
            arrays |= {addresses[name]: field.at, name: field.values}
        path = _step_path(self._folder, self._rank, len(self._digests))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                np.savez(file, **arrays)
            self._digests.append(_digest_of(path))
            content = {**about, "rank": self._rank, "steps": self._digests}
            manifest = {"format": FORMAT, "version": VERSION, "content": content}
            draft = self._folder / f"rank{self._rank}.draft"
            draft.write_text(json.dumps({**manifest, "sha256": _seal(content)}, indent=1))
            draft.replace(draft.with_suffix(".json"))
        except OSError as error:
            raise AdapterError(
                f"record cannot write {path}: {error.strerror}. Give --out an empty folder with "
                "5 GB free, and record one job into it."
            ) from None


class Record:
    """All ranks of one job. `about` is what rank 0 says of it."""

    def __init__(self, folder: str | Path, verify: bool = True) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            raise AdapterError(f"{folder} is not a folder. Name the --out of 'npu-adapter record'.")
        found = {path.name: _manifest(path) for path in manifests_in(self.folder)}
        if not found:
            raise AdapterError(f"{folder} holds no record. Name the --out of 'npu-adapter record'.")
        if len({rank["job"] for rank in found.values()}) > 1:
            raise AdapterError(f"{folder} mixes the files of several jobs. Record it again.")
        world = next(iter(found.values()))["world"]
        self.ranks = []
        for rank in range(world):
            if found.get(f"rank{rank}.json", {}).get("rank") != rank:
                raise AdapterError(
                    f"{folder} lacks rank {rank} of {world}. Copy the files of all nodes into "
                    "this one folder."
                )
            self.ranks.append(found[f"rank{rank}.json"])
        self.about = self.ranks[0]
        self.steps = min(len(rank["steps"]) for rank in self.ranks)
        for rank in range(world if verify else 0):
            for step, digest in enumerate(self.ranks[rank]["steps"]):
                path = _step_path(self.folder, rank, step)
                if not path.is_file():
                    raise _damaged(path, "it is missing")
                if _digest_of(path) != digest:
                    raise _damaged(path, "its checksum is wrong")

    def step(self, number: int) -> Step:
        return Step([_step_path(self.folder, rank, number) for rank in range(len(self.ranks))])


class Step:
    def __init__(self, paths: list[Path]) -> None:
        # For this step alone, and few enough for the limit on open files.
        self._open = functools.lru_cache(maxsize=128)(lambda path: np.load(path))
        self._holders: dict[str, list[tuple[Path, str]]] = {}
        self.facts: list[dict[str, Any]] = []
        for path in paths:
            index = json.loads(self._read(path, _INDEX).tobytes())
            self.facts.append(index["facts"])
            for name, addresses in index["addresses"].items():
                self._holders.setdefault(name, []).append((path, addresses))
        self.names = self._holders.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._holders

    def field(self, name: str) -> Field:
        """With a row from each rank that holds the address."""
        holders = self._holders.get(name, [])
        parts = [Field(self._read(path, at), self._read(path, name)) for path, at in holders]
        return Field.joined(parts) if parts else NOTHING

    def _read(self, path: Path, name: str) -> np.ndarray:
        try:
            return self._open(path)[name]
        except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
            raise _damaged(path, f"it does not hold plain arrays ({error})") from None


def manifests_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank[0-9]*.json"))


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise AdapterError(f"{path} was not written by 'npu-adapter record'. Record the job.")
    if manifest.get("version") != VERSION:
        raise AdapterError(
            f"{path} has format {manifest.get('version')!r}, and this npu_adapter reads "
            f"{VERSION}. Record both sides with one version of npu_adapter."
        )
    if manifest.get("sha256") != _seal(manifest.get("content")):
        raise _damaged(path, "its checksum is wrong")
    return manifest["content"]


def _step_path(folder: Path, rank: int, step: int) -> Path:
    return folder / f"rank{rank}.step{step + 1}.npz"


def _seal(content: Any) -> str:
    return _hash(json.dumps(content, sort_keys=True).encode())


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return digest.hexdigest()


def _damaged(path: Path, why: str) -> AdapterError:
    return AdapterError(f"{path} is damaged: {why}. Copy it again, or record the job again.")
