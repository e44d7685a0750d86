"""Asks one function of the real wheel and of the emulator. The adapter is off on both sides."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
import warnings

from tests.support.ranks import ROOT, clean_env

TIMEOUT = 120


class Side:
    """A process that has loaded `torch_npu`, and forks a fresh one for each question."""

    def __init__(self, name):
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.contract.sides", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=clean_env(NPU_ADAPTER="0"),
        )

    def ask(self, function, *args):
        pickle.dump(pickle.dumps((function, args)), self.process.stdin)
        self.process.stdin.flush()
        answer, failure = pickle.load(self.process.stdout)
        assert failure is None, f"on the {self.name}: {failure}"
        return answer

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=30)


def _answer(question, pipe):
    try:
        function, args = pickle.loads(question)
        pipe.send((function(*args), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))
    os._exit(0)


def _ask_child(question):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(question, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIMEOUT) else (None, "no answer in time")
    except EOFError:
        child.join(TIMEOUT)
        return None, f"the process died with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _serve(name):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    if name == "emulator":
        from npu_adapter import emulator

        emulator.start()
    import torch._dynamo  # noqa: F401  (fake tensors need it, and it is slow to import)
    import torch_npu

    assert (name == "emulator") == ("npu_adapter" in torch_npu.__file__.split(os.sep)[-4:])
    while sys.stdin.buffer.peek(1):
        pickle.dump(_ask_child(pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
