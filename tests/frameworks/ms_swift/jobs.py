"""Runs ms-swift's own entry points on ranks that are forked from one slow import."""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time

from tests.support.ports import free_port
from tests.support.ranks import TIMEOUT

_context = multiprocessing.get_context("forkserver")
# All but swift.megatron's own modules, one of which initialises the device as it is imported.
_context.set_forkserver_preload(
    [
        *("npu_adapter", "swift.megatron", "mcore_bridge.model", "swift.pipelines.train.sft"),
        *("swift.rlhf_trainers.dpo_trainer", "matplotlib.pyplot", "torch.utils.tensorboard"),
        __name__,
    ]
)

#: check_model asks ModelScope's server about the model.
OFFLINE = {"check_model": False, "use_hf": True}
#: Megatron's fused cross entropy rounds its gradient to bf16.
FP32 = {"torch_dtype": "float32", "fp16": False, "bf16": False, "cross_entropy_loss_fusion": False}


def flags(options):
    return [text for name, value in options.items() for text in (f"--{name}", str(value))]


class Job:
    """What a finished job has left in its folder."""

    def __init__(self, folder, output):
        self.folder, self.output = folder, output

    def logged(self, name):
        rows = map(json.loads, (self.folder / "logging.jsonl").read_text().splitlines())
        return [row[name] for row in rows if name in row]

    def peak(self, rank):
        return int(self.folder.with_suffix(f".{rank}.peak").read_text())

    @property
    def launches(self):
        return json.loads(self.folder.with_suffix(".launches").read_text())


def run_command(command, folder, world, timeout=3 * TIMEOUT, **options):
    """Run ``npu-adapter exec megatron COMMAND``, as a user types it."""
    env = {**os.environ, "NPROC_PER_NODE": str(world), "MASTER_PORT": str(free_port())}
    emulate = ["--emulate"] if env.pop("NPU_ADAPTER_EMULATE", None) else []
    arguments = flags({**OFFLINE, "output_dir": folder, **options})
    line = ["npu-adapter", "exec", *emulate, "megatron", command, *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, env=env, start_new_session=True, **streams) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, output[-10000:]
    return Job(folder, output)


def run(command, folder, world=1, timeout=TIMEOUT, env=(), **options):
    """`command` is what follows ``megatron`` on the command line."""
    arguments = flags({**OFFLINE, "output_dir": folder, **options})
    env = {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": free_port(), **dict(env)}
    ranks = [
        _context.Process(target=_rank, args=(command, arguments, folder, rank, env))
        for rank in range(world)
    ]
    deadline = time.monotonic() + timeout
    try:
        for rank in ranks:
            rank.start()
        while not any(r.exitcode for r in ranks) and time.monotonic() < deadline:
            if not (running := [rank.sentinel for rank in ranks if rank.exitcode is None]):
                break
            multiprocessing.connection.wait(running, 1)
        statuses = [rank.exitcode for rank in ranks]
    finally:
        for rank in filter(lambda rank: rank.is_alive(), ranks):
            rank.kill()
    logs = [folder.with_suffix(f".{rank}.log").read_text() for rank in range(world)]
    assert statuses == [0] * world, "\n".join(log[-5000:] for log in logs)
    return Job(folder, "".join(logs))


def _rank(command, arguments, folder, rank, env):
    import swift.megatron
    import swift.utils

    from npu_adapter import emulator

    # ms-swift collects garbage often, which would copy every page that the fork shares.
    gc.freeze()
    with open(folder.with_suffix(f".{rank}.log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    env = {**env, "RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({name: str(value) for name, value in env.items()})
    # As in a process that torchrun has started.
    multiprocessing.set_start_method("fork", force=True)
    # Drawing the curves would take longer than the training.
    swift.utils.plot_images = lambda *folders: None
    getattr(swift.megatron, f"megatron_{command}_main")(arguments)
    fakes = ("mindspeed", "megatron_adaptor", "transformer_engine", "apex", "fla")
    assert not [name for name in sys.modules if name.partition(".")[0] in fakes]
    if emulator.is_running():
        folder.with_suffix(f".{rank}.peak").write_text(str(emulator.usage().peak_memory))
    if rank == 0 and emulator.is_running():
        folder.with_suffix(".launches").write_text(json.dumps(emulator.usage().launches))
