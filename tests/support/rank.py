"""The inside of one rank. Tests use `device()`, which is right on either side."""

import copyreg
import datetime
import faulthandler
import io
import os
import pickle
import sys
import time
import traceback
import warnings
from pathlib import Path

from tests.support import calls

_side = "bare"


def device():
    """This rank's device: an NPU, a GPU, or on the reference side the CPU."""
    import torch

    if _side == "npu":
        return torch.device("npu", torch.npu.current_device())
    if _side == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def on_npu_side():
    return _side == "npu"


def on_cuda_side():
    return _side == "cuda"


def megatron_release():
    from megatron.core import package_info

    return package_info.MAJOR, package_info.MINOR


def prepare_reference():
    from tests.support import cuda_on_cpu, rank_parent

    rank_parent.import_torch()  # Its own modules are to see no shim as they are imported.
    cuda_on_cpu.install()


def main(job, index):
    global _side
    _side = job["side"]
    folder = Path(job["folder"])
    _redirect(folder / f"{index}.log")
    # Shows where a rank hangs, just before it is stopped.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(job["timeout"] - 1, 1))
    try:
        outcome = _dumps((_call(job, index), None, None))
    except BaseException as error:
        outcome = _dumps((None, traceback.format_exc(), _exception_lines(error)))
        (folder / f"{index}.failed").touch()
    sys.stdout.flush()
    sys.stderr.flush()
    (folder / f"{index}.draft").write_bytes(outcome)
    (folder / f"{index}.draft").rename(folder / f"{index}.out")
    # Peers may still be reading from this rank. The parent ends it.
    time.sleep(job["timeout"])


def _exception_lines(error):
    """The error's type and message, after those of what it was raised from."""
    earlier = _exception_lines(error.__cause__) if error.__cause__ else ""
    return earlier + "".join(traceback.format_exception_only(error))


def _redirect(log):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _call(job, index):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(job["world"]))
    os.environ.update(MASTER_PORT=str(job["port"]), **job["env"])
    if job["path"] and job["path"] not in sys.path:
        sys.path.insert(0, job["path"])
    warnings.filterwarnings("ignore", message=".*(Apex|absl|full scope|MAX_CONNECTIONS).*")
    if _side == "npu":
        import npu_adapter  # noqa: F401

        if job["deterministic"]:
            _be_deterministic()
        # Each launch sums in another order, but a test that fails does so every time.
        if unordered := sys.modules.get("npu_adapter.emulator.operators.unordered"):
            unordered.chance.seed(f"{job['seed']} {index}")
    elif _side == "reference" and not job["preloaded"]:
        prepare_reference()
    if job["init"]:
        _join(job, index)
    function, args = pickle.loads(Path(job["folder"], "call").read_bytes())
    result = calls.reporting(function, *args) if _side == "npu" else function(*args)
    # A job goes on after an alarm. A test that plants a fault takes its alarms off the list.
    alarms = getattr(sys.modules.get("npu_adapter.ops.guard"), "alarms", None)
    assert not alarms, alarms
    return result


def _be_deterministic():
    """Without this a card does not repeat its sums bit for bit, and nor does the emulator."""
    import torch

    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    # Unlike use_deterministic_algorithms, this does not import the compiler.
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False


def _join(job, index):
    import torch

    backend = "gloo"
    if _side == "npu":
        torch.npu.set_device(index)
        backend = "hccl"
    elif _side == "cuda":
        torch.cuda.set_device(index)
        backend = "nccl"
    torch.distributed.init_process_group(
        backend,
        init_method=f"file://{job['folder']}/store",
        rank=index,
        world_size=job["world"],
        timeout=datetime.timedelta(seconds=job["timeout"]),
    )


def _dumps(value):
    import torch

    def on_host(tensor):
        buffer = io.BytesIO()
        torch.save(tensor.detach().to("cpu", copy=True), buffer)
        return _load_tensor, (buffer.getvalue(),)

    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        torch.Tensor: on_host,
        torch.nn.Parameter: on_host,
    }
    pickler.dump(value)
    return buffer.getvalue()


def _load_tensor(data):
    import torch

    return torch.load(io.BytesIO(data))
