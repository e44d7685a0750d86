"""Reference: stock Megatron, told that it has an Ampere card."""

import types

import pytest
import torch

from tests.support.ranks import RankFailure, on_npu, on_reference

OPTIONS = {"init": False, "training": True}


def on_an_ampere_card():
    from megatron.training.arguments import get_device_arch_version

    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(major=8)
    return get_device_arch_version()


def ask():
    # This is the module that imports it by name and acts on the answer.
    from megatron.training.arguments import get_device_arch_version

    return get_device_arch_version(), torch.npu.is_initialized()


def test_the_answer_is_an_ampere_cards_and_no_device_is_touched():
    assert on_npu(ask, **OPTIONS) == [(on_reference(on_an_ampere_card, **OPTIONS)[0], False)]


def test_off_every_rank_initialises_a_card_before_choosing_its_own():
    assert on_npu(ask, disable=["device_arch"], **OPTIONS)[0][1] is True


def test_off_and_untranslated_it_raises():
    with pytest.raises(RankFailure, match=r"not compiled with CUDA|no NVIDIA driver|Error.*triton"):
        on_npu(ask, disable=["device_arch", "megatron_source", "cuda_calls"], **OPTIONS)
