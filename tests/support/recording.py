"""Records the differential test's cases on both sides, many in one start of the ranks."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import differential
from tests.support.rank import on_npu_side
from tests.support.ranks import RankFailure, on_npu, on_reference


@contextlib.contextmanager
def recording(out, against=None, steps=differential.STEPS):
    from npu_adapter.comparing.recorder import Recorder
    from npu_adapter.comparing.start import Request

    with contextlib.closing(Recorder(Request(str(out), against and str(against), steps))):
        yield


def compared(first, second):
    from npu_adapter.comparing.comparison import compare
    from npu_adapter.comparing.files import Record

    return compare(Record(first), Record(second))


def record_each(runs):
    """A run is its folder, the record to replay or None, a case, and a fault or None.

    A fault is a function of the trainer that returns a context.
    """
    differential.mend_stock()
    for out, against, case, fault in runs:
        if on_npu_side():
            torch.set_deterministic_debug_mode("error" if case.deterministic else "default")
        differential.forget_the_last_model()
        with recording(out, against):
            trainer = differential.CaseTrainer(case)
            with fault(trainer) if fault else contextlib.nullcontext():
                trainer.results()
        dist.barrier()
        Path(f"{out}.done").touch()


def record_stock(folder, cases):
    """Return the folder of each case's record."""
    folders = {name: folder / f"stock {name}" for name in cases}
    on_reference(record_each, [(folders[name], None, case, None) for name, case in cases.items()])
    return folders


def record_ours(runs, **options):
    """On two ranks. After a run that fails they are out of step, so the rest get new ones."""
    runs, errors = sorted(runs, key=lambda run: run[2].layout), {}
    while runs:
        try:
            on_npu(record_each, runs, world=2, deterministic=False, **options)
            break
        except RankFailure as failure:
            failed, *runs = [run for run in runs if not Path(f"{run[0]}.done").exists()]
            errors[failed[0]] = max(filter(None, failure.errors), key=len)
    return errors
