"""Runs a job on both sides, and holds ours to the other's losses, norms and gradients."""

import math

from tests.cuda import job
from tests.support.differences import TOLERANCES
from tests.support.ranks import on_npu
from tests.support.runs import assert_same_run

UNDER_PRETRAIN = {"init": False, "training": True}


def _call(case):
    return job.train, case.flags, case.documents, case.own_weights


def on_our_side(case):
    return on_npu(*_call(case), world=case.world, disable=case.without, **UNDER_PRETRAIN)


def check_job(reference, name, case):
    """`reference` is `on_cuda`, or like it."""
    theirs = reference(name, *_call(case), world=case.world, **UNDER_PRETRAIN)
    for found, wanted in zip(on_our_side(case), theirs, strict=True):
        assert_same_steps(found, wanted, case.flags)
        assert not gradients_that_differ(found["gradients"], wanted["gradients"], case.flags)


def check_resume(reference, name, flags):
    """From the other side's checkpoint, we go on as it did."""
    ((theirs, files),) = reference(f"saved_{name}", job.train_and_save, flags, **UNDER_PRETRAIN)
    (ours,) = on_npu(job.resume, flags, files, **UNDER_PRETRAIN)
    assert_same_steps(ours, after_the_save(theirs), flags)


def after_the_save(report):
    return {figure: report[figure][job.SAVED_STEP :] for figure in ("losses", "grad_norms")}


def is_half(flags):
    return bool({"--bf16", "--fp16"} & set(flags.split()))


def assert_same_steps(found, wanted, flags):
    assert_same_run(found, wanted, 2e-2 if is_half(flags) else 1e-4, relative=True)


def gradients_that_differ(found, wanted, flags):
    """By name, each error as a share of the gradient's norm. The limits are those for the CPU."""
    assert wanted and list(found) == list(wanted)
    exact, half = TOLERANCES.values()
    limit, noise = (half, 0.05) if is_half(flags) else (exact, 1e-3)
    # A gradient that is zero in theory is only rounding.
    floor = noise * max(norm for norm, *_ in wanted.values())
    errors = {}
    for name, (norm, *sums) in wanted.items():
        distance = math.dist(found[name][1:], sums) / math.sqrt(len(sums))
        errors[name] = max(distance, abs(found[name][0] - norm)) / max(norm, floor)
    return {name: error for name, error in errors.items() if not error < limit}
