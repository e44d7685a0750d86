"""Megatron-Bridge's own trainer, with the fusions and overlaps of its recipes, on mock data.

Reference: the uninterrupted run.
"""

import re

import pytest

from tests.frameworks.verl.inputs import OFFLINE
from tests.support.ranks import on_npu

pytestmark = pytest.mark.slow


def train(folder, save, load):
    from megatron.bridge import AutoBridge
    from megatron.bridge.training import config
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    model = AutoBridge.from_hf_pretrained(folder).to_megatron_provider(load_weights=False)
    model.tensor_model_parallel_size, model.sequence_parallel = 2, True
    model.seq_length, model.cross_entropy_fusion_impl = 32, "te"
    job = config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(train_iters=4, global_batch_size=4, micro_batch_size=2),
        validation=config.ValidationConfig(eval_interval=100, eval_iters=0),
        optimizer=config.OptimizerConfig(lr=1e-2, min_lr=0.0, use_distributed_optimizer=True),
        scheduler=config.SchedulerConfig(
            start_weight_decay=0.0, end_weight_decay=0.0, lr_decay_style="constant"
        ),
        ddp=config.DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
        ),
        dataset=config.GPTDatasetConfig(
            random_seed=1,
            seq_length=32,
            reset_attention_mask=False,
            reset_position_ids=False,
            eod_mask_loss=False,
            split="9999,8,2",
            dataloader_type="single",
            num_workers=0,
        ),
        logger=config.LoggerConfig(log_interval=1),
        tokenizer=config.TokenizerConfig(
            tokenizer_type="HuggingFaceTokenizer", tokenizer_model=folder
        ),
        checkpoint=config.CheckpointConfig(
            save=save, load=load, save_interval=2, ckpt_step=load and 2
        ),
        mixed_precision="bf16_mixed",
    )
    pretrain(job, forward_step)


def steps(*arguments):
    output = on_npu(train, *arguments, world=2, init=False, env=OFFLINE, timeout=1200).output
    return re.findall(r"iteration +(\d+)/.*lm loss: (\S+).*grad norm: (\S+)", output)


@pytest.mark.deterministic
def test_it_trains_saves_and_resumes(model, tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    straight = steps(model("qwen3"), first, None)
    assert len(straight) == 4 and float(straight[-1][1]) < float(straight[0][1])
    assert steps(model("qwen3"), second, first) == straight[2:]
