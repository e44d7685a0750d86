"""Megatron's own --use-torch-fsdp2."""

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import on_reference

FSDP = "--use-torch-fsdp2 --no-gradient-accumulation-fusion"


def layout(iteration, model):
    weight = model.decoder.layers[0].mlp.linear_fc2.weight
    return weight.device_mesh.device_type, weight.to_local().shape[0] / weight.shape[0]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("stock"), f"{PLAIN} {LLAMA}", side=on_reference)[0]


@pytest.mark.parametrize("spec", [pytest.param(PLAIN, id="local"), pytest.param("", id="default")])
def test_trains_as_unsharded_stock_megatron_does(tmp_path, stock, spec):
    ours, _ = pretrain(tmp_path, f"{spec} {LLAMA} {FSDP}", world=2, after_step=layout)
    assert ours["observed"] == [("npu", 0.5)] * 4
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert ours["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torch_dist", "torch_dcp"])
@pytest.mark.parametrize("precision", ["", "--bf16"], ids=["fp32", "bf16"])
def test_resumes_exactly(tmp_path, kind, precision):
    job = f"{PLAIN} {LLAMA} {FSDP} {precision} --ckpt-format {kind}".split()
    saving = [*job, "--save", tmp_path / "saved", "--save-interval", 100]
    straight, _ = pretrain(tmp_path, job, world=2)
    pretrain(tmp_path, [*saving, "--exit-interval", 2], world=2)
    resumed, _ = pretrain(tmp_path, [*job, "--load", tmp_path / "saved"], world=2)
    assert resumed["iterations"] == [3, 4]
    assert resumed["losses"] == straight["losses"][2:]
