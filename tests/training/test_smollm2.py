"""The example on real weights, which it downloads from the Hugging Face hub."""

import contextlib
import re
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.ranks import ROOT, compared_with, on_npu


def run_example():
    sys.argv = ["finetune_smollm2.py", "--steps=2"]
    runpy.run_path(str(ROOT / "examples" / "finetune_smollm2.py"), run_name="__main__")


@pytest.mark.slow
def test_logits_and_the_answer_match_transformers_and_fine_tuning_is_the_same_at_tp_1_and_2():
    compared_with("transformers on the CPU")
    losses = {}
    for ranks in (1, 2):
        output = on_npu(run_example, world=ranks, init=False, timeout=800).output
        (difference,) = re.findall(r"largest difference .*: (\S+)", output)
        assert float(difference) <= 1e-3
        assert "answer: The capital of France is Paris." in output
        losses[ranks] = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    first, second = losses[1]
    assert second < first - 0.1
    assert losses[2] == pytest.approx(losses[1], abs=1e-3)


def train_and_answer(dtypes):
    """For each dtype, the operators that the guard has proved. An alarm fails the rank."""
    import transformers
    from megatron.core.transformer.module import Float16Module

    from npu_adapter.ops import guard
    from tests.support.gpt import start_megatron

    example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "finetune_smollm2.py")))
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = transformers.AutoModelForCausalLM.from_pretrained(name)
    row = tokenizer(example.TEXT * 2, return_tensors="pt")["input_ids"].to("npu")
    start_megatron()
    proved = []
    for dtype in dtypes:
        model = example.build_model(source.config, 1)
        model.load_state_dict(example.convert_weights(source, model.config))
        config, is_fp16 = model.config, dtype == torch.float16
        config.params_dtype, config.fp16, config.bf16 = dtype, is_fp16, not is_fp16
        layout = example.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        wrapped = example.DistributedDataParallel(config, layout, Float16Module(config, model))
        settings = example.OptimizerConfig(lr=2e-5, fp16=is_fp16, bf16=not is_fp16)
        optimizer = example.get_megatron_optimizer(settings, [wrapped])
        guard.verdicts.clear()
        # In fp16 the first loss scale overflows, as a job's does.
        for scale in (2**24, 2**8) if is_fp16 else (1,):
            wrapped.zero_grad_buffer()
            optimizer.zero_grad()
            with every_call_checked(guard):
                (wrapped(row[:, :-1], None, None, labels=row[:, 1:]).mean() * scale).backward()
            example.finalize_model_grads([wrapped])
            optimizer.step()
        with torch.inference_mode(), every_call_checked(guard):
            context = example.StaticInferenceContext(1, row.shape[1])
            for tokens in (row[:, :-1], row[:, -1:]):
                model.eval()(
                    tokens, None, None, inference_context=context, runtime_gather_output=True
                )
                context.sequence_len_offset += tokens.shape[1]
                context.enable_decode_mode()
        proved.append(
            {name for (name, _), state in guard.verdicts.items() if state == guard._RIGHT}
        )
    return proved


class Forgetful(dict):
    def get(self, key, default):
        return default


@contextlib.contextmanager
def every_call_checked(guard):
    """The outliers are in later layers, which a job's one check of a kind does not reach."""
    with mock.patch.object(guard, "verdicts", Forgetful()) as seen:
        yield
    guard.verdicts.update(seen)


@pytest.mark.slow
@pytest.mark.long
def test_the_kernel_guard_raises_no_alarm_in_any_layer_in_half_precision():
    kernels = "rms_norm swiglu_backward rotary_mul fusion_attention_grad grouped_matmul_add_"
    for proved in on_npu(train_and_answer, [torch.bfloat16, torch.float16], timeout=800)[0]:
        assert proved >= {"_fused_adamw_", *(f"npu_{name}" for name in kernels.split())}
