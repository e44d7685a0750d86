"""Reference: stock Megatron on one rank, with two separate projections."""

import pytest

from tests.support import specs
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.17")


MODEL = specs.configured(specs.MODELS["mla"], moe_layer_freq=[0, 0], qk_layernorm=True).but(steps=2)


def train_fused(layouts, weights):
    from megatron.core import parallel_state

    runs = []
    for config in layouts:
        job = specs.configured(MODEL.but(tp=2, spec="te"), mla_down_proj_fusion=True, **config)
        trainer = specs.Trainer(job, weights)
        assert any("linear_qkv_down_proj" in name for name, _ in trainer.gpt.named_parameters())
        runs.append(trainer.run(job.steps))
        parallel_state.destroy_model_parallel()
    return runs


@pytest.mark.feature("MLA's fused down projection")
def test_it_loads_stock_weights_and_trains_as_on_one_rank(tmp_path):
    (stock,) = on_reference(specs.train, MODEL, None, str(tmp_path))
    for run in on_npu(train_fused, [{}, {"sequence_parallel": True}], str(tmp_path), world=2)[0]:
        assert_same_run(run, stock)
