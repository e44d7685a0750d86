"""Outside ``pretrain()``, a stage without a mask must not let documents see each other."""

from tests.support.differential import Case, CaseTrainer
from tests.support.errors import error_of
from tests.support.ranks import on_npu
from tests.support.releases import layer_specs


class ForgetfulTrainer(CaseTrainer):
    def model_inputs(self, samples):
        inputs = super().model_inputs(samples)
        if self.gpt.pre_process:
            return inputs
        return {**inputs, "attention_mask": None, "packed_seq_params": None}


def outcomes(specs):
    for spec in specs:
        for harmless in ("causal", "right"):
            ForgetfulTrainer(Case(spec=spec, layout="pp", batches=harmless)).forward_backward()
    return [
        error_of(ForgetfulTrainer(Case(spec=spec, layout="pp", batches=kind)).forward_backward)
        for spec in specs
        for kind in ("documents", "left", "packed")
    ]


def test_every_stage_raises_unless_the_mask_was_needless():
    for errors in on_npu(outcomes, layer_specs(), world=2):
        assert all("on every stage" in error for error in errors), errors
