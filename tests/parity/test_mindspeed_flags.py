import pytest

from tests.support import arguments
from tests.support.ranks import RankFailure, on_npu, on_reference

FLAGS = "--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb"
OPTIONS = {"init": False, "training": True}


def parsed(flags, patched=True):
    if not patched:
        import npu_adapter

        npu_adapter.undo("mindspeed_flags")
    return {name: repr(value) for name, value in vars(arguments.parse(flags)).items()}


def test_the_flags_are_accepted_and_megatrons_own_arguments_stay_as_they_are():
    stock = on_reference(parsed, "--use-flash-attn", **OPTIONS)[0]
    ours = on_npu(parsed, FLAGS, **OPTIONS)[0]
    assert {name: ours[name] for name in stock} == stock
    assert [ours[flag[2:].replace("-", "_")] for flag in FLAGS.split()] == ["True"] * 4


def test_off_the_parser_rejects_them():
    with pytest.raises(RankFailure) as failure:
        on_npu(parsed, FLAGS, False, **OPTIONS)
    assert "unrecognized arguments: --use-fused-rmsnorm" in failure.value.output
