"""FP8 through ms-swift: training on an A5, and Hugging Face's FP8 weights on any chip."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.frameworks.ms_swift import jobs
from tests.support.kernels import needs_emulator

pytestmark = [pytest.mark.slow, needs_emulator]
BLOCK = 40  # No width of the models is a multiple of it.


def matmuls(job):
    return job.launches.get("npu_quant_matmul", 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", {"fp8_recipe": "delayed", "tuner_type": "lora"}),
        ("qwen3_moe", {"fp8_recipe": "blockwise", "tuner_type": "full", "fp8_param_gather": True}),
    ],
)
def test_an_a5_trains_in_fp8_and_an_a2_in_bf16_if_asked(train, kind, options):
    plain = train(kind, tuner_type=options["tuner_type"])
    options = {"fp8_format": "e4m3", **options}
    on_a5 = train(kind, env=(("NPU_ADAPTER_CHIP", "A5"),), **options)
    on_a2 = train(kind, env=(("NPU_ADAPTER_FP8_AS_BF16", "1"),), **options)
    assert matmuls(on_a5) > 0 == matmuls(on_a2)
    assert on_a5.logged("loss") == pytest.approx(plain.logged("loss"), rel=0.02)
    assert on_a2.logged("loss") == pytest.approx(plain.logged("loss"), rel=2e-3)
    for config in on_a5.folder.glob("checkpoint-*/config.json"):
        assert "quantization_config" not in json.loads(config.read_text())


def export_through_megatron_bridge(source, folder):
    """This environment lacks Megatron-Bridge, which writes only the weights."""
    from swift.megatron.model.utils import MegatronBridgeBackend
    from transformers import AutoConfig

    args = SimpleNamespace(fp8_format="e4m3", fp8_recipe="blockwise", fp8_param_gather=True)
    backend = MegatronBridgeBackend(mock.Mock(), AutoConfig.from_pretrained(source))
    claims = []
    for is_fp8 in (False, True):
        models = [SimpleNamespace(config=SimpleNamespace(fp8_param=is_fp8))]
        backend.save_weights(models, folder, args=args)
        claims.append("quantization_config" in json.loads((folder / "config.json").read_text()))
    return claims


def test_an_export_through_megatron_bridge_does_not_claim_fp8_weights(model, tmp_path):
    given = model("qwen3")["model"], tmp_path
    with jobs._context.Pool(1) as pool:
        claims = pool.apply_async(export_through_megatron_bridge, given).get(jobs.TIMEOUT)
    assert claims == [False, True]


@pytest.mark.long
def test_a_reference_model_gets_the_delayed_scales_of_a_policy_that_equals_it(train):
    options = {"rlhf_type": "dpo", "tuner_type": "full", "lr": 1e-12, "fp8_format": "e4m3"}
    job = train("qwen3", "rlhf", env=(("NPU_ADAPTER_CHIP", "A5"),), **options)
    assert matmuls(job) and job.logged("rewards/chosen") == [0, 0, 0]


def quantize(source, folder, restored):
    """Write the model in FP8, and as bf16 what those weights stand for."""
    stored, values = {}, load_file(source / "model.safetensors")
    for name, weight in values.items():
        stored[name] = weight
        if name.endswith("proj.weight"):
            blocks = [rows.split(BLOCK, 1) for rows in weight.float().split(BLOCK)]
            scale = torch.tensor([[b.abs().max() / 448 for b in row] for row in blocks])
            each = torch.kron(scale, torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / each).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            values[name] = (stored[name].float() * each).bfloat16()
    for target, tensors in ((folder, stored), (restored, values)):
        shutil.copytree(source, target)
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    how = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": how}))
    return len(stored) - len(values)


def test_fp8_weights_train_on_an_a2_as_their_values_in_bf16(train, model, tmp_path):
    folders = tmp_path / "fp8", tmp_path / "bf16"
    assert quantize(model("qwen3_moe")["model"], *folders) == 2 * (4 + 3 * 8)
    ours, wanted = (train("qwen3_moe", model=folder, tuner_type="full") for folder in folders)
    assert ours.logged("loss")[0] == wanted.logged("loss")[0]
