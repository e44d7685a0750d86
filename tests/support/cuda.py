"""Stock Megatron on a GPU with TransformerEngine as a reference: live, or from a record.

    on_cuda("name", f, x, world=2)    what each rank returned, as with `on_npu`

TEST_CUDA_PYTHON names a Python that has torch for CUDA, TransformerEngine and pytest. It is not
.venv's, where patches would decline beside TransformerEngine. On a host with NVIDIA's driver the
default is python3. With TEST_CUDA=record the results are stored too, and with TEST_CUDA=replay the
GPU is not used. A test is skipped while its release has no record at all. After that, a record
that is missing or stale fails it.
"""

import dataclasses
import datetime
import functools
import importlib.util
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.digest import digest_of
from tests.support.releases import installed_version

RECORDS = ranks.ROOT / "tests/cuda/records"
LIVE = "stock Megatron on CUDA, live"
RECORDED = "stock Megatron on CUDA, from a record"
NOT_CUDA = "a CPU in place of a GPU, to test the records (not CUDA)"
NONE = "none: skipped until there is a GPU or its record"
HOW_TO_RECORD = "Run `make record-cuda` on a host with a GPU and TransformerEngine."

#: Otherwise fp32 matmuls and Triton's kernels round to TF32.
_EXACT = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee", "NCCL_SOCKET_IFNAME": "lo"}
_PROBE = """
import json, torch, transformer_engine, transformer_engine.pytorch
versions = {package.__name__: package.__version__ for package in (torch, transformer_engine)}
cards = {"name": torch.cuda.get_device_name(), "cards": torch.cuda.device_count()}
print(json.dumps({"device": "cuda", **cards, **versions}))
"""


@dataclasses.dataclass(frozen=True)
class Host:
    """`facts` go into each record. `run` is called like `on_npu`."""

    facts: dict
    run: object


@functools.cache
def gpu_host():
    """None if there is no such host, unless one was asked for."""
    mode, named = os.environ.get("TEST_CUDA", ""), os.environ.get("TEST_CUDA_PYTHON")
    if mode not in ("", "record", "replay"):
        pytest.exit(f"TEST_CUDA is {mode!r}. Choose record or replay, or unset it.", 2)
    is_asked_for = named or mode == "record"
    if mode == "replay" or not (is_asked_for or Path("/dev/nvidiactl").exists()):
        return None
    python = named or "python3"
    reason = "there is no such program"
    if shutil.which(python):
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True, timeout=300)
        if probe.returncode == 0:
            facts = json.loads(probe.stdout.splitlines()[-1])
            all_cards = ",".join(map(str, range(facts["cards"])))
            cards = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", all_cards)}
            return Host(facts, functools.partial(ranks.on_interpreter, python, env=_EXACT | cards))
        reason = probe.stderr.strip().rpartition("\n")[2]
    if is_asked_for:
        pytest.exit(f"{python} has no GPU with TransformerEngine ({reason}). Name one that has, "
                    "in TEST_CUDA_PYTHON.", 2)  # fmt: skip
    return None


def on_cuda(name, function, *args, **options):
    """The results are plain data and tensors. A `name` of None asks for a live run alone."""
    is_recording = os.environ.get("TEST_CUDA") == "record"
    return Reference(RECORDS, gpu_host(), is_recording)(name, function, *args, **options)


def lacks_apex():
    """For a GPU's rank. Megatron's fused gradient accumulation needs this extension."""
    return importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is None


@dataclasses.dataclass(frozen=True)
class Reference:
    root: Path
    host: Host | None = None
    is_recording: bool = False

    def __call__(self, name, function, *args, world=1, training=False, **options):
        version = installed_version(training)
        path = self.root / version / f"{name}.pt"
        is_live = self.host is not None and world <= self.host.facts["cards"]
        if not is_live and (name is None or not path.exists()):
            self._stop_without_a_record(name, path, world)
        digest = name and digest_of(function, args, world)
        if not is_live:
            return self._replay(path, digest)
        results = list(self.host.run(function, *args, world=world, training=training, **options))
        if self.is_recording and name:
            facts = {**self.host.facts, "megatron": version, "date": str(datetime.date.today())}
            self._store(path, {"facts": facts, "digest": digest, "results": results})
        ranks.compared_with(LIVE if self.host.facts["device"] == "cuda" else NOT_CUDA)
        return results

    def _stop_without_a_record(self, name, path, world):
        hosts = [self.host.facts] if self.host else _hosts_of(path.parent)
        if name is None:
            reason = "it runs only live, on a GPU with TransformerEngine"
        elif not hosts:
            reason = f"no CUDA record exists for Megatron {path.parent.name}"
        elif all(facts["cards"] < world for facts in hosts):
            reason = f"it needs {world} GPUs"
        else:
            pytest.fail(f"The record {path} is missing. {HOW_TO_RECORD}", pytrace=False)
        ranks.compared_with(NONE)
        pytest.skip(reason)

    def _store(self, path, record):
        import torch

        self._check_device(path, record)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        torch.save(record, draft)
        _load(draft)  # Or a result that is not plain data would fail only where it is replayed.
        draft.replace(path)

    def _replay(self, path, digest):
        record = _load(path)
        self._check_device(path, record)
        if record["digest"] != digest:
            pytest.fail(
                f"The record {path} is stale: its job's code or arguments have changed since "
                f"{record['facts']['date']}. {HOW_TO_RECORD}",
                pytrace=False,
            )
        ranks.compared_with(RECORDED if record["facts"]["device"] == "cuda" else NOT_CUDA)
        return record["results"]

    def _check_device(self, path, record):
        if self.root == RECORDS and record["facts"]["device"] != "cuda":
            pytest.fail(f"{path} is not a GPU's result, and does not belong there.", pytrace=False)


def _load(path):
    import torch

    return torch.load(path, weights_only=True)


def _hosts_of(folder):
    return [_load(path)["facts"] for path in folder.glob("*.pt")]
