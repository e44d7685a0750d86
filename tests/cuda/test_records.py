"""Recording and replaying. A CPU stands in for the GPU, in temporary records that say so."""

import copy
import dataclasses
import functools
import importlib
import sys

import pytest
import torch

from tests.cuda import comparison
from tests.cuda.jobs import JOBS, LLAMA, PLAIN
from tests.support import cuda, ranks
from tests.support.cuda import Host, Reference
from tests.support.digest import digest_of
from tests.support.releases import installed_version

A_CPU = {"device": "cpu", "name": "a CPU, not a GPU", "cards": 1}
IN_PLACE = Host(A_CPU, lambda function, *args, **options: [function(*args)])
Failed, Skipped = pytest.fail.Exception, pytest.skip.Exception
with_pretrain = pytest.mark.megatron(since="0.17", training=True)


@pytest.fixture(autouse=True)
def counted(monkeypatch):
    """Keeps these tests out of the report."""
    monkeypatch.setattr(ranks, "references_used", set())
    return lambda: {reference for reference, _ in ranks.references_used}


def doubled(number):
    return torch.tensor(2 * number)


def test_a_record_is_replayed_and_a_cpus_never_counts_as_cuda(tmp_path, counted):
    assert Reference(tmp_path, IN_PLACE)("two", doubled, 1) == [2] and not [*tmp_path.iterdir()]
    Reference(tmp_path, IN_PLACE, is_recording=True)("two", doubled, 1)
    assert Reference(tmp_path)("two", doubled, 1) == [2]
    assert counted() == {cuda.NOT_CUDA}


def test_tests_are_skipped_until_the_first_record_and_then_need_their_own(tmp_path, counted):
    replay = Reference(tmp_path)
    with pytest.raises(Skipped, match="no CUDA record exists"):
        replay("two", doubled, 1)
    assert counted() == {cuda.NONE}
    Reference(tmp_path, IN_PLACE, is_recording=True)("two", doubled, 1)
    with pytest.raises(Failed, match=r"four\.pt is missing"):
        replay("four", doubled, 2)
    with pytest.raises(Failed, match=r"two\.pt is stale"):
        replay("two", doubled, 2)
    with pytest.raises(Skipped, match="needs 2 GPUs"):
        replay("wide", doubled, 1, world=2)


def test_a_cpus_record_cannot_be_among_the_projects(tmp_path, monkeypatch):
    Reference(tmp_path, IN_PLACE, is_recording=True)("two", doubled, 1)
    monkeypatch.setattr(cuda, "RECORDS", tmp_path)
    for reference in (Reference(tmp_path), Reference(tmp_path, IN_PLACE, is_recording=True)):
        with pytest.raises(Failed, match="not a GPU's result"):
            reference("two", doubled, 1)


SOURCE = """
SCALE = 2
def unused(): return 0
def helper(x):
    # Why.
    return SCALE * x
def run(x): return helper(x) + 1
"""


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("+ 1", "+ 10", True),
        ("SCALE * x", "SCALE ** x", True),
        ("SCALE = 2", "SCALE = 20", True),
        ("return 0", "return 10", False),
        ("# Why.", "# Another reason.\n", False),
    ],
)
def test_a_record_is_stale_once_code_that_it_ran_changes(tmp_path, monkeypatch, old, new, is_stale):
    digests = []
    for index, text in enumerate([SOURCE, SOURCE.replace(old, new)]):
        (tmp_path / str(index)).mkdir()
        (tmp_path / f"{index}/recorded_job.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / str(index))
        digests.append(digest_of(importlib.import_module("recorded_job").run, 1))
        del sys.modules["recorded_job"]
    assert (digests[0] != digests[1]) == is_stale


def test_the_digest_of_a_job_follows_it_into_the_support_files(monkeypatch):
    before = digest_of(comparison.job.train)
    monkeypatch.setattr("tests.support.gpt.values_of", doubled)
    assert digest_of(comparison.job.train) != before


@with_pretrain
def test_a_job_is_held_to_its_record(tmp_path):
    case, replay = JOBS["local_llama"], Reference(tmp_path)
    recording = Reference(tmp_path, Host(A_CPU, ranks.on_reference), is_recording=True)
    comparison.check_job(recording, "it", case)
    with pytest.raises(Failed, match="is stale"):
        comparison.check_job(replay, "it", dataclasses.replace(case, flags=f"{case.flags} --bf16"))
    # One gradient's sign is wrong, which no loss or norm shows.
    path = tmp_path / installed_version(training=True) / "it.pt"
    record = torch.load(path)
    sound = copy.deepcopy(record["results"][0]["gradients"])
    name = next(name for name in sound if "linear_qkv" in name)
    record["results"][0]["gradients"][name][1:] = [-total for total in sound[name][1:]]
    torch.save(record, path)
    assert [*comparison.gradients_that_differ(sound, record["results"][0]["gradients"], "")] == [
        name
    ]
    with pytest.raises(AssertionError):
        comparison.check_job(replay, "it", case)


@pytest.mark.slow
@with_pretrain
def test_another_interpreters_checkpoint_resumes_from_its_record(tmp_path):
    run = functools.partial(ranks.on_interpreter, sys.executable, env={}, side="reference")
    # A CPU's generator has another state than a GPU's or an NPU's.
    flags = f"{LLAMA} {PLAIN} --train-iters 6 --no-load-rng"
    for reference in (Reference(tmp_path, Host(A_CPU, run), True), Reference(tmp_path)):
        comparison.check_resume(reference, "it", flags)
