"""The checks behind the support table can fail."""

import pytest
import torch

from ci import matrix_run, matrix_table
from tests.support import calls
from tests.support.gpt import Job, train
from tests.support.ranks import RankFailure, on_npu

NOT_IN_A_DENSE_GELU_MODEL = """
    context_parallel tp_2d rope swiglu token_permute te_spec torch_fsdp2 grouped_matmul
    masked_softmax grad_accumulation
"""


def outcomes_of(job):
    with calls.traced() as seen:
        train(job)
    assert seen.trained_or_generated()
    return seen.outcomes()


def test_a_dense_gelu_model_on_one_rank_is_credited_only_with_what_it_uses():
    (outcomes,) = on_npu(outcomes_of, Job(llama=False, steps=1))
    called = {name for name, outcome in outcomes.items() if outcome == "called"}
    assert called.isdisjoint(NOT_IN_A_DENSE_GELU_MODEL.split())
    assert called >= {"attention", "megatron_source", "optimizer_step"}
    assert outcomes["unsupported"] == "options only"


@pytest.mark.megatron(since="0.13")
def test_a_llama_under_the_te_spec_is_credited_with_its_kernels():
    (outcomes,) = on_npu(outcomes_of, Job(spec="te", steps=1))
    assert {outcomes[name] for name in ("rope", "swiglu", "te_spec")} == {"called"}
    assert outcomes["grouped_matmul"] == "not called"


def test_a_patch_is_excused_only_if_every_run_that_had_it_on_skipped_it():
    first = {"a": "called", "b": "skipped: old", "c": "skipped: old", "d": "disabled"}
    second = {"a": "not called", "b": "not called", "c": "disabled", "d": "disabled"}
    merged = matrix_run.merge([first, second])
    assert merged == {"a": "called", "b": "not called", "c": "skipped: old", "d": "not called"}
    assert [problem.split()[0] for problem in matrix_run.uncalled({"patches": merged})] == [
        "b",
        "d",
    ]


def test_an_uncalled_patch_is_untested_only_if_none_of_its_feature_tests_could_run():
    outcomes = {"a::x": "deselected", "a::y": "skipped", "b::x": "skipped", "b::y": "passed"}
    tests = {
        f"tests/parity/test_{name.replace('::', '.py::')}": {"feature": "row", "outcome": seen}
        for name, seen in outcomes.items()
    }
    found = matrix_run.without_untested(dict.fromkeys("abc", "not called"), tests)
    assert found == {"a": "not tested", "b": "not called", "c": "not called"}


def test_skips_and_tests_that_never_ran_are_counted():
    outcomes = ["passed", "passed", "skipped", "not run", "failed", "deselected"]
    counts = matrix_run.tally({str(n): {"outcome": seen} for n, seen in enumerate(outcomes)})
    assert matrix_table.summary(counts) == "2 passed, 1 skipped, 2 failed"


def test_the_page_shows_the_stored_results():
    page = matrix_run.PAGE.read_text()
    assert matrix_table.with_tables(page, matrix_run.stored_results()) == page


def fail_on_a_telling_line():
    return torch.ones(1)[1], "a telling line"


def test_a_failures_message_has_the_exception_and_not_the_lines_of_the_test():
    with pytest.raises(RankFailure, match="IndexError: index 1") as failure:
        on_npu(fail_on_a_telling_line, init=False)
    assert "telling" not in str(failure.value)
    assert "a telling line" in failure.value.errors[0]
    assert "a telling line" in str(failure.value.__cause__)
