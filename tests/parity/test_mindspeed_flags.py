"""Reference: stock Megatron without the flags."""

import pytest

from tests.support import arguments
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import RankFailure, on_npu, on_reference

FLAGS = "--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb"


@pytest.mark.feature("`pretrain()` with MindSpeed's flags")
def test_a_script_with_the_flags_trains_as_stock_megatron_without_them(tmp_path):
    (stock,) = pretrain(tmp_path, f"{PLAIN} {LLAMA}", side=on_reference)
    (ours,) = pretrain(tmp_path, f"{LLAMA} {FLAGS}")
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert ours["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


def parse_without_the_patch():
    import npu_adapter

    npu_adapter.undo("mindspeed_flags")
    arguments.parse(FLAGS)


def test_off_the_parser_rejects_them():
    with pytest.raises(RankFailure) as failure:
        on_npu(parse_without_the_patch, init=False, training=True)
    assert "unrecognized arguments: --use-fused-rmsnorm" in failure.value.output
