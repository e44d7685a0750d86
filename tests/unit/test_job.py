"""The small job lies in the package, and the stock reference trains it too."""

import sys

from tests.support import gpt
from tests.support.ranks import on_reference


def modules_of_the_adapter_after_a_step():
    gpt.train(gpt.Job(steps=1, batch=1))
    return [name for name in sys.modules if name.partition(".")[0] == "npu_adapter"]


def test_the_job_loads_nothing_of_the_adapter():
    assert on_reference(modules_of_the_adapter_after_a_step) == [[]]
