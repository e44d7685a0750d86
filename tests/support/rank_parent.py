"""Does the slow imports once, and then forks ranks for `ranks.py`, a job per line of input."""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from tests.support.ports import free_port

TORCH = [
    "pytest",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
]
MEGATRON = [
    "megatron.core",
    "megatron.core.models.gpt",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "megatron.core.dist_checkpointing.strategies.torch",
]


def import_torch():
    for module in TORCH:
        importlib.import_module(module)


def preload(kind, path):
    from tests.support import rank, stock_mends

    if kind == "nothing":
        return
    if path:
        sys.path.insert(0, path)
    if kind == "npu":
        importlib.import_module("npu_adapter")
    import_torch()
    if kind == "reference":
        rank.prepare_reference()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in MEGATRON if kind != "torch" else ():
            importlib.import_module(module)
    if kind == "reference":
        stock_mends.skip_empty_quantisation()
    # Keeps the children's collector off these pages, which it would copy.
    gc.freeze()


def run(job):
    from tests.support import rank

    if job["preload_training"]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("megatron.training")
    job["port"] = free_port()
    pids = []
    try:
        for index in range(job["world"]):
            if (pid := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    os.setpgid(0, 0)
                    rank.main(job, index)
                finally:
                    os._exit(1)
            pids.append(pid)
        return watch(job, pids)
    finally:
        # Each rank leads a process group, which also holds the workers that it started.
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def watch(job, pids):
    """Wait until every rank has reported or died. Return how each ended, if it left no report."""
    folder = Path(job["folder"])
    deadline = time.monotonic() + job["timeout"]
    waiting, endings = dict(enumerate(pids)), {}
    unfinished = f"still running after {job['timeout']} s"
    while waiting and time.monotonic() < deadline:
        time.sleep(0.01)
        for index, pid in list(waiting.items()):
            death = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if not death and not (folder / f"{index}.out").exists():
                continue
            del waiting[index]
            if death:
                how = "with status" if death.si_code == os.CLD_EXITED else "by signal"
                endings[index] = f"died {how} {death.si_status}"
            if death or (folder / f"{index}.failed").exists():
                deadline = min(deadline, time.monotonic() + job["grace"])
                unfinished = "stopped after another rank had failed"
    return [endings.get(index, unfinished) for index in range(len(pids))]


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    preload(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
