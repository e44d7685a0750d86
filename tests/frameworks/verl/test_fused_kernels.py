"""``use_fused_kernels``, through the API of verl's SFT trainer.

Reference: the same job with the plain output layer.
"""

import json
import os

import pytest

from tests.frameworks.verl import inputs
from tests.support.ranks import on_npu

pytestmark = pytest.mark.slow

FUSED = "model.use_fused_kernels=True"
VARIANTS = [[], [FUSED], [FUSED, "engine.sequence_parallel=False"]]


def train_each(folder, common):
    import hydra
    from verl.trainer.sft_trainer import SFTTrainer

    for index, variant in enumerate(VARIANTS):
        os.environ["VERL_FILE_LOGGER_PATH"] = f"{folder}/{index}.jsonl"
        options = [*common, *variant, f"trainer.default_local_dir={folder}/{index}"]
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("sft_trainer_engine", options)
        trainer = SFTTrainer(config)
        trainer.fit()
        assert trainer.engine.engine_config.use_fused_kernels == (FUSED in variant)


def test_it_trains_as_the_plain_output_layer(model, tmp_path):
    data = inputs.write_data(tmp_path / "data.parquet", 12)
    common = [
        "engine=megatron",
        "optim=megatron",
        "engine.tensor_model_parallel_size=2",
        "data.train_batch_size=4",
        "data.num_workers=0",
        "checkpoint.save_contents=[extra]",
        "trainer.total_epochs=1",
        "trainer.device=npu",
        "trainer.logger=[file]",
    ]
    common += [f"model.path={model('qwen3')}", f"data.train_files={data}"]
    on_npu(train_each, tmp_path, common, world=2, env=inputs.OFFLINE, timeout=1200)
    plain, *fused = (
        [json.loads(line)["data"] for line in file.read_text().splitlines()]
        for file in sorted(tmp_path.glob("*.jsonl"))
    )
    assert len(plain) == 3 and len(fused) == 2
    for name, tolerance in (("train/loss", 3e-3), ("train/grad_norm", 2e-2)):
        expected = pytest.approx([step[name] for step in plain], rel=tolerance)
        assert [[step[name] for step in run] for run in fused] == [expected] * 2
