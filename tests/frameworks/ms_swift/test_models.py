"""mcore-bridge through its own API, on two ranks that start once.

Reference: transformers on the CPU.
"""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.frameworks.ms_swift.inputs import MODELS, SHAPE
from tests.support.checkpoints import failure_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.slow

IMAGE, LENGTHS = 300, [10, 6]
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16, "initializer_range": 0.1}
DELTA_NET = {name: value for name, value in MODELS["qwen3_next"].items() if "expert" not in name}
del DELTA_NET["moe_intermediate_size"]
CONFIGS = {
    "qwen3_vl": {
        "text_config": {**SHAPE, "rope_parameters": {**ROPE, "mrope_section": [4, 2, 2]}},
        "vision_config": {**VISION, "deepstack_visual_indexes": [0]},
        "image_token_id": IMAGE,
    },
    "qwen3_5": {
        "text_config": {
            **SHAPE,
            **DELTA_NET,
            "rope_parameters": {**ROPE, "mrope_section": [1, 1, 0]},
        },
        "vision_config": VISION,
    },
    "llama": {**SHAPE, "attention_bias": True},
    "qwen3": SHAPE,
}


def batch(kind):
    """Qwen3-VL's is one sample with an image across the middle. Qwen3.5's is a pack of two."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(256, (1, sum(LENGTHS)), generator=generator)
    lengths = LENGTHS if kind == "qwen3_5" else [sum(LENGTHS)]
    positions = torch.cat([torch.arange(length) for length in lengths]).expand(3, 1, -1)
    inputs = {"input_ids": tokens, "position_ids": positions}
    if kind == "qwen3_vl":
        tokens[0, 5:9] = IMAGE
        inputs["pixel_values"] = torch.randn(16, 24, generator=generator)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    return inputs, tokens.roll(-1, 1), lengths


def load(folder):
    from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
    from megatron.core.transformer.enums import AttnBackend

    settings = hf_to_mcore_config(transformers.AutoConfig.from_pretrained(folder))
    settings |= {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    settings |= {"attention_backend": AttnBackend.auto, "cross_entropy_loss_fusion": False}
    config = ModelConfig(**settings, params_dtype=torch.float32)
    (model,) = get_mcore_model(config)
    config.bridge.load_weights([model], folder)
    model.npu()
    return model


def losses_and_gradients(kind, folder):
    """The gradients are those of the modules that come from transformers, by their last names."""
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.packed_seq_params import PackedSeqParams

    model = load(folder)
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    inputs, labels, lengths = batch(kind)
    bounds = torch.tensor([0, *lengths]).cumsum(0).int().npu()
    pack = PackedSeqParams("thd", bounds, bounds, None, None, max(lengths), max(lengths))
    inputs = {name: tensor.npu() for name, tensor in inputs.items()}
    losses = wrapped(**inputs, labels=labels.npu(), packed_seq_params=pack)
    losses.sum().backward()
    finalize_model_grads([wrapped])
    part = (
        "visual.visual" if kind == "qwen3_vl" else "language_model.decoder.layers.0.self_attention"
    )
    gradients = {n: p.main_grad.cpu() for n, p in model.get_submodule(part).named_parameters()}
    return losses.detach().cpu()[0], gradients


def run(home):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    found = {kind: losses_and_gradients(kind, f"{home}/{kind}") for kind in ("qwen3_vl", "qwen3_5")}
    return found | {k: failure_of(lambda k=k: load(f"{home}/{k}")) for k in ("llama", "qwen3")}


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    if "vision_config" in CONFIGS[kind]:
        return transformers.AutoModelForImageTextToText.from_config(config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    for kind in CONFIGS:
        build(kind).save_pretrained(home / kind)
    headless = load_file(file := home / "qwen3/model.safetensors")
    save_file({name: t.clone() for name, t in headless.items() if "lm_head" not in name}, file)
    env = {"USE_MCORE_GDN": "0", "HF_HUB_OFFLINE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return on_npu(run, str(home), world=2, env=env)[0]


@pytest.mark.parametrize(
    ("kind", "part"),
    [("qwen3_vl", "model.visual"), ("qwen3_5", "model.language_model.layers.0.linear_attn")],
)
def test_gradients_under_sequence_parallelism(results, kind, part):
    model, (inputs, labels, lengths) = build(kind), batch(kind)
    tokens, positions = (inputs.pop(n).split(lengths, -1) for n in ("input_ids", "position_ids"))
    logits = [
        model(input_ids=own, position_ids=places, **inputs).logits[0]
        for own, places in zip(tokens, positions, strict=True)
    ]
    losses = torch.nn.functional.cross_entropy(torch.cat(logits), labels[0], reduction="none")
    losses.sum().backward()
    gradients = {name: p.grad for name, p in model.get_submodule(part).named_parameters()}
    torch.testing.assert_close(results[kind], (losses, gradients), rtol=1e-3, atol=1e-4)


def test_a_load_that_leaves_a_parameter_or_drops_a_bias_stops(results):
    assert "gave no values to output_layer.weight." in results["qwen3"]
    assert "no place for model.layers.0.self_attn.o_proj.bias" in results["llama"]
