"""Reference: the scores in float64, and stock Megatron's clipping of the weights from those."""

import pytest
import torch

from tests.support import gpt
from tests.support.pretrain import LLAMA, pretrain
from tests.support.rank import device, on_npu_side
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.16")

JOB = gpt.Job(dtype=torch.float32, batch=2, config={"qk_clip": True, "qk_clip_threshold": 0.5})


def note_in_float64(module, arguments):
    query, key = (tensor.detach().cpu().double() for tensor in arguments[:2])
    key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
    scores = torch.einsum("qbnd,kbnd->nbqk", query, key) * module.softmax_scale
    future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    found = scores.masked_fill(future, -torch.inf).amax((1, 2, 3)).float().to(device())
    before = getattr(module, "current_max_attn_logits", None)
    module.current_max_attn_logits = found if before is None else torch.maximum(before, found)


class Clipping(gpt.Trainer):
    def train_step(self):
        from types import SimpleNamespace

        from megatron.core.optimizer.qk_clip import clip_qk

        result = super().train_step()
        self.largest.append(clip_qk([SimpleNamespace(module=self.model)]))
        return result


def train(job):
    trainer = Clipping(job)
    trainer.largest = []
    for layer in () if on_npu_side() else trainer.gpt.decoder.layers:
        layer.self_attention.core_attention.register_forward_pre_hook(note_in_float64)
    return trainer.run(3), trainer.largest


@pytest.mark.feature("QK clipping")
def test_clipping_trains_as_stock_megatron_would_with_the_statistic():
    expected, largest = on_reference(train, JOB)[0]
    assert largest[1] < largest[0] / 1.2
    run, found = on_npu(train, JOB.but(spec="te"))[0]
    assert found == pytest.approx(largest, rel=1e-4)
    assert_same_run(run, expected)


def logged_before_and_after_the_queries_vanish():
    from types import SimpleNamespace

    from megatron.core.optimizer.qk_clip import clip_qk

    trainer, logged = gpt.Trainer(JOB.but(config={"log_max_attention_logit": True})), []
    for _ in range(2):
        trainer.forward_backward()
        logged.append(clip_qk([SimpleNamespace(module=trainer.model)], log_max_only=True))
        for layer in trainer.gpt.decoder.layers:
            layer.self_attention.linear_qkv.weight.detach().zero_()
    return logged


def test_the_log_is_of_one_step():
    first, second = on_npu(logged_before_and_after_the_queries_vanish)[0]
    assert first > 0.1 and second == 0


def largest_of_each_head():
    from npu_adapter.ops.attention import Options, Packing, attention

    query, key = torch.randn(2, 12, 4, 8, generator=torch.Generator().manual_seed(0))
    scores = torch.einsum("qnd,knd->nqk", query.double(), key.double()) * 0.3
    blocks = scores[:, :5, :5], scores[:, 5:, 5:]
    expected = torch.stack([block.amax((1, 2)) for block in blocks]).amax(0).float()
    found = []
    for fused in (True, False):
        found.append(torch.full([4], -torch.inf, device=device()))
        packing = Packing((5, 12), (5, 12))
        options = Options(0.3, packing=packing, fused=fused, largest_logits=found[-1])
        attention(query.to(device()), key.to(device()), key.to(device()), options)
    return found, [expected] * 2


def test_each_head_of_a_packed_batch_gets_its_own_on_both_routes():
    torch.testing.assert_close(*on_npu(largest_of_each_head)[0])


@pytest.mark.slow
def test_pretrain_clips_alike_under_context_parallelism(tmp_path):
    flags = f"{LLAMA} --bf16 --qk-clip --qk-clip-threshold 0.1 --log-max-attention-logit"
    (alone,) = pretrain(tmp_path, flags)
    assert alone["losses"] != pytest.approx(
        pretrain(tmp_path, f"{LLAMA} --bf16")[0]["losses"], 2e-3
    )
    for algorithm in ("a2a", "p2p"):
        split = f"{flags} --context-parallel-size 2 --cp-comm-type {algorithm}"
        losses = pretrain(tmp_path, split, world=2)[0]["losses"]
        assert losses == pytest.approx(alone["losses"], rel=2e-3)


def train_without_the_patch():
    import npu_adapter

    npu_adapter.undo("qk_clip")
    train(JOB)


def test_off_the_flag_is_refused():
    with pytest.raises(RankFailure, match="needs the patch qk_clip"):
        on_npu(train_without_the_patch)
