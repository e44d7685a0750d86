"""Runs a test's function on fresh ranks and returns what each of them returned.

    on_npu(f, x, world=2)                 with the adapter: on NPUs if there are any, else emulated
    on_npu(f, disable=["norm"])           the same with patches off
    on_reference(f, x)                    stock Megatron, no adapter, on the CPU and Gloo
    on_bare_torch(f, env=npu_env())       only torch is loaded, for tests of the import itself

`f` is a module-level function, and imports Megatron inside its body. Tensors come back on the
CPU. Every call forks new processes from one that has done the slow imports, so a call costs a
fraction of a second, and no state is carried over: two calls are a save and a real resume.
"""

import atexit
import collections
import functools
import importlib.util
import json
import os
import pickle
import select
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = float(os.environ.get("TEST_TIMEOUT", 240))

ON_CPU = "stock Megatron on CPU and Gloo (test shim)"

#: For the report: each kind of reference, paired with each test that has used it.
references_used = set()
#: How often a test has had a result of `on_reference`.
comparisons = 0
#: Whether the running test is marked `deterministic`.
is_deterministic = False
_launches = collections.Counter()


class RankFailure(Exception):
    """Some rank raised, died or hung. `errors` has a traceback or None for each rank.

    The message has the exceptions alone. A traceback quotes the test's own lines, so a pattern
    that was matched against it could pass on any error.
    """

    def __init__(self, errors, exceptions, output):
        self.errors, self.output = errors, output
        super().__init__(_by_rank(exceptions))


class RankTracebacks(Exception):
    """The cause of a `RankFailure`, through which pytest shows where each rank failed."""


def _by_rank(texts):
    return "".join(f"\n--- rank {rank} ---\n{text}" for rank, text in enumerate(texts) if text)


class Results(list):
    """One result per rank. `output` is what the ranks printed."""

    output = ""


def on_npu(function, *args, disable=(), enable=(), env=None, **options):
    """Options: `world`, `timeout`, and those of `_run`."""
    switches = {"NPU_ADAPTER_DISABLE": ",".join(disable), "NPU_ADAPTER_ENABLE": ",".join(enable)}
    env = {**{name: value for name, value in switches.items() if value}, **(env or {})}
    needs_new_import = any(name.startswith("NPU_ADAPTER") for name in env)
    parent = "torch" if needs_new_import else "npu"
    return _run(parent, "npu", function, args, env={**npu_env(), **env}, **options)


def on_reference(function, *args, env=None, preloaded=True, **options):
    """`preloaded=False` leaves it to the function to import Megatron."""
    _count_comparison()
    env = {"NPU_ADAPTER": "0", **(env or {})}
    parent = "reference" if preloaded else "torch"
    return _run(parent, "reference", function, args, env=env, **options)


def shared_reference(function):
    """Caches a function that calls `on_reference`, for tests in several files."""
    cached = functools.cache(function)

    def shared(*args, **kwargs):
        _count_comparison()
        return cached(*args, **kwargs)

    return shared


def _count_comparison():
    global comparisons
    comparisons += 1
    compared_with(ON_CPU)


def on_interpreter(python, function, *args, env, side="cuda", training=False, **options):
    """Stock Megatron under another Python, which is given this one's copy of it.

    Its ranks do all their imports themselves: one may start CUDA, which no fork survives.
    """
    with tempfile.TemporaryDirectory(prefix="megatron-") as folder:
        Path(folder, "megatron").symlink_to(megatron_folder(training))
        env = {"NPU_ADAPTER": "0", **env}
        return _run("nothing", side, function, args, env, python=python, path=folder, **options)


def on_bare_torch(function, *args, env=None, **options):
    return _run("torch", "bare", function, args, env=env or {}, **{"init": False, **options})


def compared_with(reference):
    """Tell the report of the running test's reference, such as "float64 torch"."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    references_used.add((reference, test))


def npu_env():
    """The variables that give a process an `npu` device on this host."""
    return {} if has_npu() else {"NPU_ADAPTER_EMULATE": "1"}


def clean_env(**extra):
    """An environment for a subprocess: loopback only, one thread, no GPU, no switches."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("NPU_ADAPTER") or name in ("NPU_ADAPTER_CACHE", "NPU_ADAPTER_CHIP")
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    env["CUDA_VISIBLE_DEVICES"] = ""
    if not has_npu():
        env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return {**env, **extra}


@functools.cache
def has_npu():
    return any(Path("/dev").glob("davinci[0-9]*"))


@functools.cache
def training_path():
    """The folder to put first on the path to get `megatron.training`, or None if it is there.

    Wheels hold it only from 0.17, so `make setup` keeps such a release beside the default one.
    """
    roots = importlib.util.find_spec("megatron").submodule_search_locations
    if any(Path(root, "training").is_dir() for root in roots):
        return None
    folder = Path(sys.prefix, "megatron-training")
    assert folder.is_dir(), f"{folder} is missing: run make setup"
    return folder


def megatron_folder(training=False):
    """The package that ranks will import, found without importing it."""
    if beside := training and training_path():
        return beside / "megatron"
    roots = importlib.util.find_spec("megatron").submodule_search_locations
    return next(Path(root) for root in roots if Path(root, "core", "package_info.py").exists())


def _run(parent, side, function, args, env, world=1, init=True, training=False, **limits):
    """`init=False` leaves the device and torch.distributed alone. `training=True` gives a
    Megatron that has `megatron.training`. `grace` is how long to wait for the other ranks once
    one has failed. `deterministic=True` fixes the order of an NPU's sums, like the mark of that
    name, for a run that several tests share."""
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        folder = Path(folder)
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        job = {"folder": str(folder), "side": side, "world": world, "init": init, "env": env}
        job |= {"timeout": TIMEOUT, "grace": 1, "deterministic": is_deterministic}
        job |= {"path": str(training_path() or "") if training else "", **limits}
        test = os.environ.get("PYTEST_CURRENT_TEST")
        _launches[test] += 1
        job["seed"] = f"{test} {_launches[test]}"
        job["preloaded"] = parent in ("npu", "reference")
        job["preload_training"] = training and job["preloaded"]
        path = job["path"] if job["preloaded"] else ""
        endings = _parent(parent, path, job.get("python", sys.executable)).run(job)
        output = "".join(p.read_text(errors="replace") for p in sorted(folder.glob("*.log")))
        print(output, end="")
        outcomes = [_outcome(folder / f"{rank}.out", endings[rank]) for rank in range(world)]
    values, errors, exceptions = map(list, zip(*outcomes, strict=True))
    if any(errors):
        raise RankFailure(errors, exceptions, output) from RankTracebacks(_by_rank(errors))
    results = Results(values)
    results.output = output
    return results


def _outcome(path, ending):
    return pickle.loads(path.read_bytes()) if path.exists() else (None, ending, ending)


class _Parent:
    """The process that ranks are forked from. It ends when its input is closed."""

    def __init__(self, kind, path, python):
        env = clean_env(**(npu_env() if kind == "npu" else {}))
        if kind == "reference":
            env.update(NPU_ADAPTER="0", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        self.process = subprocess.Popen(
            [python, "-m", "tests.support.rank_parent", kind, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=env,
            text=True,
        )
        atexit.register(self.close)

    def run(self, job):
        try:
            print(json.dumps(job), file=self.process.stdin, flush=True)
            # The margin covers the imports, and a first build of the emulator.
            ready = select.select([self.process.stdout], [], [], job["timeout"] + 300)[0]
            answer = self.process.stdout.readline() if ready else ""
            assert answer, "the ranks' parent process failed; see its output"
        except BaseException:
            self.close()
            raise
        return json.loads(answer)

    def close(self):
        self.process.terminate()
        self.process.wait(30)


_parents = {}


def _parent(*key):
    if key not in _parents or _parents[key].process.poll() is not None:
        _parents[key] = _Parent(*key)
    return _parents[key]
