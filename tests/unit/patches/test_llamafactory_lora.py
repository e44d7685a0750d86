"""LlamaFactory's arguments, in a miniature. Its route to Megatron is not on PyPI."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from npu_adapter import UnsupportedError
from npu_adapter.patches.fixes.llamafactory_lora import if_supported, with_adapters

LORA = {"finetuning_type": "lora", "stage": "sft", "lora_target": ["all"]}


def start(model=(), run=(), tuning=()):
    groups = [SimpleNamespace(**dict(group)) for group in (model, {}, run, LORA | dict(tuning))]
    return if_supported(lambda *_: "started", *groups, None)


@pytest.mark.parametrize("tuning", [{}, {"finetuning_type": "full", "stage": "dpo"}])
def test_lora_and_full_tuning_start(tuning):
    assert start(tuning=tuning) == "started"


@pytest.mark.parametrize(
    ("job", "named"),
    [
        ({"tuning": {"stage": "dpo"}}, "stage dpo has no finetuning_type lora"),
        ({"tuning": {"finetuning_type": "freeze"}}, "no finetuning_type freeze"),
        ({"tuning": {"use_dora": True, "lora_target": ["q_proj"]}}, "use_dora, lora_target"),
        ({"model": {"adapter_name_or_path": ["old"]}}, "adapter_name_or_path"),
        ({"run": {"save_hf_model": True}}, "save_hf_model"),
    ],
)
def test_what_would_be_ignored_stops_the_job(job, named):
    with pytest.raises(UnsupportedError, match=named):
        start(**job)


def test_the_trainer_gets_the_adapted_model_with_adapters_in_fp32(monkeypatch):
    adapted = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    adapted.weight.requires_grad_(False)
    peft = Mock(LoraConfig=dict, get_peft_model=Mock(return_value=adapted))
    roll = Mock(**{"find_all_linear_modules.return_value": ["b", "a"]})
    monkeypatch.setitem(sys.modules, "peft", peft)
    monkeypatch.setitem(sys.modules, "mcore_adapter.adapters", roll)
    chunks = SimpleNamespace(models=[base := Mock()], parameters=adapted.parameters)
    tuning = SimpleNamespace(**LORA, lora_rank=4, lora_alpha=8, lora_dropout=0.1)

    with_adapters(Mock(), chunks, tuning)

    config = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "target_modules": ["a", "b"]}
    peft.get_peft_model.assert_called_once_with(base, config)
    assert chunks.models == [adapted]
    assert (adapted.weight.dtype, adapted.bias.dtype) == (torch.bfloat16, torch.float32)
