"""Megatron is told of an Ampere card, before any rank has chosen its own."""

import pytest
import torch

from tests.support.ranks import RankFailure, on_npu

OPTIONS = {"init": False, "training": True}


def ask():
    # This is the module that imports it by name and acts on the answer.
    from megatron.training.arguments import get_device_arch_version

    return get_device_arch_version(), torch.npu.is_initialized()


def test_the_answer_is_an_ampere_cards_and_no_device_is_touched():
    assert on_npu(ask, **OPTIONS) == [(8, False)]


def test_off_every_rank_initialises_a_card_before_choosing_its_own():
    assert on_npu(ask, disable=["device_arch"], **OPTIONS)[0][1] is True


def test_off_and_untranslated_it_raises():
    with pytest.raises(
        RankFailure, match=r"not compiled with CUDA|no NVIDIA driver|=megatron_source"
    ):
        on_npu(ask, disable=["device_arch", "megatron_source", "cuda_calls"], **OPTIONS)
