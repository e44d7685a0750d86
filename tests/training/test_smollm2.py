"""The example on real weights, which it downloads from the Hugging Face hub."""

import re
import runpy
import sys

import pytest

from tests.support.ranks import ROOT, compared_with, on_npu


def run_example():
    sys.argv = ["finetune_smollm2.py", "--steps=2"]
    runpy.run_path(str(ROOT / "examples" / "finetune_smollm2.py"), run_name="__main__")


@pytest.mark.slow
def test_logits_and_the_answer_match_transformers_and_fine_tuning_is_the_same_at_tp_1_and_2():
    compared_with("transformers on the CPU")
    losses = {}
    for ranks in (1, 2):
        output = on_npu(run_example, world=ranks, init=False, timeout=800).output
        (difference,) = re.findall(r"largest difference .*: (\S+)", output)
        assert float(difference) <= 1e-3
        assert "answer: The capital of France is Paris." in output
        losses[ranks] = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    first, second = losses[1]
    assert second < first - 0.1
    assert losses[2] == pytest.approx(losses[1], abs=1e-3)
