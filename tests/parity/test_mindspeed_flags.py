"""Reference: stock Megatron without the flags, or with its own flags for the same thing."""

import re
import sys

import pytest

from npu_adapter.errors import UnsupportedError
from tests.support import arguments
from tests.support.errors import error_of
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.rank import megatron_release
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
    arguments.validate(FLAGS)


def test_off_they_are_refused():
    with pytest.raises(RankFailure, match=r"--use-fused-rmsnorm.*needs the patch mindspeed_flags"):
        on_npu(parse_without_the_patch, init=False, training=True)


EXPERTS = "--num-experts 4 --num-layers 3"
EQUIVALENTS = {
    "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path a/b --tokenizer-not-use-fast": (
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model a/b --tokenizer-hf-no-use-fast"
    ),
    "--tokenizer-type Llama2Tokenizer --tokenizer-model a --tokenizer-name-or-path b": (
        "--tokenizer-type Llama2Tokenizer --tokenizer-model a"
    ),
    f"{EXPERTS} --n-shared-experts 2 --moe-intermediate-size 8 --first-k-dense-replace 1": (
        f"{EXPERTS} --moe-shared-expert-intermediate-size 16 --moe-ffn-hidden-size 8 "
        "--moe-layer-freq [0,1,1]"
    ),
    "--moe-token-dispatcher-type alltoall_seq --router-gating-in-fp32 --shared-expert-gate": (
        "--moe-token-dispatcher-type alltoall --moe-router-dtype fp32 --moe-shared-expert-gate"
    ),
    "--n-group 4 --topk-group 2 --routed-scaling-factor 2.5": (
        "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5"
    ),
    "--multi-head-latent-attention --qk-rope-head-dim 4 --qk-nope-head-dim 8": (
        "--multi-latent-attention --qk-pos-emb-head-dim 4 --qk-head-dim 8"
    ),
    "--context-parallel-size 8 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2": (
        "--context-parallel-size 8 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 4"
    ),
    "--disable-gloo-group --npu-deterministic --op-cal-tflops": (
        "--disable-gloo-process-groups --deterministic-mode --log-throughput"
    ),
    "--moe-permutation-async-comm --sparse-mode 2 --shape-order BNSD --optimization-level 2": "",
}


def differences_from_megatrons_flags():
    parsed = {
        flags: map(vars, map(arguments.parse, (flags, own))) for flags, own in EQUIVALENTS.items()
    }
    return {
        flags: {k: (a.get(k), b.get(k)) for k in {*a, *b} if a.get(k, ...) != b.get(k, ...)}
        for flags, (a, b) in parsed.items()
    }


@pytest.mark.megatron(since="0.17", training=True)  # The table has that release's spellings.
def test_a_flag_with_an_equivalent_parses_as_that_and_leaves_no_trace():
    results = on_npu(differences_from_megatrons_flags, init=False, training=True)
    assert results == [{flags: {} for flags in EQUIVALENTS}]
    assert results.output.count("--n-shared-experts is read as") == 1


def fields_that_megatron_lacks():
    from npu_adapter.mcore.options.declarations import MindSpeedFlag
    from npu_adapter.mcore.options.declared import declared

    plain = [f.sets for f in declared(MindSpeedFlag) if ":" not in f.sets]
    fields = {field for sets in plain for field in ([sets] if isinstance(sets, str) else sets)}
    if megatron_release() < (0, 17):  # There only our profiler reads them.
        fields -= {"pytorch_profiler_collect_callstack", "pytorch_profiler_collect_shapes"}
    return fields - set(vars(arguments.parse()))


def test_every_equivalent_is_a_field_of_megatrons():
    assert on_npu(fields_that_megatron_lacks, init=False, training=True) == [set()]


FAULTS = {
    "--fix-router": "--fix-router: use --moe-router-force-load-balancing",
    "--moe-zero-memory-num-layers=2": "--moe-zero-memory-num-layers: use --recompute-granularity",
    "--position-embedding-type alibi": "--position-embedding-type alibi: this feature has no",
    "--sparse-mode 4": "--sparse-mode 4: remove it; ask for a window with --window-size",
    "--tokenizer-type PretrainedFromHF": "folder with --tokenizer-name-or-path",
    "--qk-nope-head-dim 8 --qk-head-dim 16": "it means qk_head_dim=8, but that is 16",
    "--n-shared-experts 1": "--n-shared-experts: give an expert's width",
    "--prompt-type qwen": "--prompt-type: Megatron has no such flag",
}


def errors_of_the_parser():
    with pytest.raises(UnsupportedError) as caught:
        arguments.parse(" ".join(FAULTS))
    with pytest.raises(SystemExit):
        arguments.parse("--num-layer 2")
    return str(caught.value)


def test_one_error_names_every_replacement_and_a_mere_typo_gets_the_parsers():
    results = on_npu(errors_of_the_parser, init=False, training=True)
    assert [line for line in FAULTS.values() if line not in results[0]] == []
    assert results[0].count("\n") == len(FAULTS)
    assert "unrecognized arguments: --num-layer 2" in results.output


def taken_over():
    import npu_adapter
    from npu_adapter.mcore.options.declarations import Flag

    flags = [Flag(option, action="store_true") for option in ("--op-cal-tflops", "--smart-swap")]
    npu_adapter.register(npu_adapter.Patch("user_supports", "A test.", options=flags))
    args = arguments.parse("--op-cal-tflops --smart-swap")
    return args.op_cal_tflops, args.smart_swap, args.log_throughput


def test_a_patch_that_declares_a_flag_takes_it_over():
    assert on_npu(taken_over, init=False, training=True) == [(True, True, False)]


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="63").save_pretrained(folder)


@pytest.mark.slow
def test_a_script_with_its_tokenizer_and_swapped_optimizer_trains(tmp_path):
    write_tokenizer(tmp_path / "words")
    common = [*LLAMA.split(), "--bf16", "--use-distributed-optimizer"]
    mindspeeds = ["--swap-optimizer", "--reuse-fp32-param", "--tokenizer-type", "PretrainedFromHF"]
    (plain,) = pretrain(tmp_path, common)
    (ours,) = pretrain(
        tmp_path,
        [*common, *mindspeeds, "--tokenizer-name-or-path", tmp_path / "words"],
        env={"HF_HUB_OFFLINE": "1"},
    )
    assert ours["losses"] == pytest.approx(plain["losses"], rel=1e-3)
    assert ours["grad_norms"] == pytest.approx(plain["grad_norms"], rel=1e-2)


def unread_options():
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.training.arguments import parse_args, validate_args

    def ignoring(flags):
        arguments.parse()
        sys.argv += flags.split()
        return parse_args(None, ignore_unknown_args=True)

    def built(**options):
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
        vars(config).update(options)
        TransformerBlock(config, None)

    return [
        error_of(ignoring, "--mine 1 --fix-router"),
        error_of(validate_args, arguments.parse(), {"sliding_window": 8}),
        error_of(built, routed_scaling_factor=2.5, seq_aux=True, use_flash_attn=True, mine=1),
        error_of(ignoring, "--mine 1"),
        error_of(validate_args, arguments.parse(), {"sliding_window": None, "mine": 1}),
    ]


def test_options_that_nothing_would_read_are_refused_however_they_come():
    ignored, default, attribute, *harmless = on_npu(unread_options, init=False, training=True)[0]
    assert "--fix-router: use" in ignored and "unless the script defines it" in ignored
    assert "sliding_window=8: use --window-size" in default
    assert re.findall(r"(?m)^  (\w+)=", attribute) == ["routed_scaling_factor", "seq_aux"]
    assert harmless == [None, None]
