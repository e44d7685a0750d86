"""Reference: stock Megatron, untranslated."""

import inspect
import marshal
import traceback
from pathlib import Path

import pytest
import torch

from tests.support.gpt import Job, Trainer, transformer_config
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference


def weights_after_training():
    trainer = Trainer(Job(llama=False, distributed_optimizer=True, optimizer={"adam_eps": 1e-4}))
    return trainer.run(3)["losses"], dict(trainer.gpt.named_parameters())


def test_translated_megatron_trains_as_stock_does_with_torch_cuda_untouched():
    ours = on_npu(weights_after_training, disable=["cuda_calls"])[0]
    torch.testing.assert_close(ours, on_reference(weights_after_training)[0], rtol=0, atol=1e-5)


def test_off_megatron_finds_no_device():
    with pytest.raises(RankFailure, match=r"torch\.cuda|CUDA|NPU_ADAPTER_DISABLE=megatron_source"):
        on_npu(weights_after_training, disable=["megatron_source"])


def bf16_wrapper():
    from megatron.core.transformer.module import Float16Module

    from tests.support.gpt import start_megatron

    class Probe(torch.nn.Module):
        def forward(self, x):
            self.seen = x.dtype
            return x * 2

    start_megatron()
    wrapper = Float16Module(transformer_config(Job(dtype=torch.bfloat16)), Probe())
    return wrapper(torch.ones(2, device=device())).dtype, wrapper.module.seen


def test_float16_module_casts_in_and_out():
    assert on_npu(bf16_wrapper) == on_reference(bf16_wrapper) == [(torch.float32, torch.bfloat16)]


def what_a_debugger_sees():
    from megatron.core.tensor_parallel import random

    try:
        random.CudaRNGStatesTracker().fork("missing").__enter__()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
    return frame.filename, frame.lineno, inspect.getsource(random.CudaRNGStatesTracker.fork)


def test_tracebacks_and_source_are_stock():
    assert on_npu(what_a_debugger_sees) == on_reference(what_a_debugger_sees)


def names_in_stock_bytecode():
    from megatron.core.tensor_parallel import random

    cached = Path(random.__cached__)
    stock = marshal.loads(cached.read_bytes()[16:]).co_names if cached.exists() else ()
    return "__npu_adapter__" in vars(random), "__npu_adapter__" in stock


def test_translated_code_stays_out_of_pycache():
    assert on_npu(names_in_stock_bytecode) == [(True, False)]


def fused_functions():
    from megatron.core.fusions.fused_bias_gelu import bias_gelu

    return hasattr(bias_gelu, "_torchdynamo_orig_callable"), torch.compile.__module__


def test_jit_fuser_is_eager_while_torch_compile_is_torchs():
    assert on_npu(fused_functions) == [(False, "torch")]
