"""verl and Ray, in a miniature. tests/frameworks runs the real ones.

Compared with float64 torch on the whole logits, and the model's own output layer.
"""

import gc
import importlib

import pytest
import torch
import torch.distributed as dist

from tests.support import gpt, miniature
from tests.support.ranks import has_npu, on_npu

pytestmark = pytest.mark.megatron(since="0.16")

VERL = {
    "verl/__init__.py": "",
    "verl/models/mcore/util.py": """
        def preprocess_for_mindspeed(input_ids, cu_seqlens_padded, lengths, batch_size):
            import mindspeed
    """,
    "verl/models/mcore/model_forward_fused.py": """
        def patch_fused_forward(model):
            pass
    """,
    "verl/utils/kernel/linear_cross_entropy.py": """
        def linear_cross_entropy(*arguments):
            assert False
    """,
    "verl/utils/megatron/tensor_parallel.py": """
        import torch
        def plain(x):
            return x
        is_compiled = torch.compile(dynamic=True)(plain) is not plain
    """,
    "verl/utils/megatron_utils.py": """
        def offload_megatron_model_to_cpu(models):
            pass
        def offload_megatron_optimizer(optimizers):
            pass
    """,
    "verl/utils/device.py": """
        import torch
        is_cuda_available = torch.cuda.is_available()
    """,
    "ray/_private/accelerators/npu.py": """
        class NPUAcceleratorManager:
            @staticmethod
            def get_current_node_num_accelerators():
                return -1
            @staticmethod
            def get_current_node_accelerator_type():
                return "asked CANN"
    """,
}


def start(folder):
    miniature.install(folder, "verl", "0.9.1", VERL)
    importlib.import_module("verl")


def surroundings(folder):
    start(folder)
    from ray._private.accelerators.npu import NPUAcceleratorManager as Ray
    from verl.models.mcore.util import preprocess_for_mindspeed
    from verl.utils.device import is_cuda_available
    from verl.utils.megatron.tensor_parallel import is_compiled

    preprocess_for_mindspeed(None, None, None, 1)
    cards = Ray.get_current_node_num_accelerators(), Ray.get_current_node_accelerator_type()
    return is_compiled, is_cuda_available, cards


def test_only_the_entropy_is_translated_and_ray_counts_emulated_cards(tmp_path):
    env = {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}
    cards = (-1, "asked CANN") if has_npu() else (2, None)
    assert on_npu(surroundings, tmp_path, init=False, env=env) == [(False, False, cards)]


def fused_and_whole(dtype, reduction, split):
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    torch.manual_seed(0)
    hidden, weight = torch.randn(7, 1, 16).to(dtype), torch.randn(600, 16).mul(0.3).to(dtype)
    labels, of_entropy = torch.tensor([0, 127, 128, 299, 300, 450, 599]), torch.randn(7)
    own = slice(300 * dist.get_rank(), 300 * (dist.get_rank() + 1)) if split else slice(None)

    def with_gradients(log_probs, entropy, *inputs):
        loss = log_probs.square().sum() + (entropy * of_entropy.to(entropy.device)).sum()
        return [
            t.detach().float() for t in (log_probs, entropy, *torch.autograd.grad(loss, inputs))
        ]

    inputs = hidden.npu().requires_grad_(), weight[own].npu().requires_grad_()
    group = dist.group.WORLD if split else None
    outputs = linear_cross_entropy(*inputs, labels[None].npu(), 0.7, reduction, group)
    found = with_gradients(*outputs, *inputs)
    if split:
        dist.all_reduce(found[2])

    inputs = hidden.double().requires_grad_(), weight.double().requires_grad_()
    policy = torch.distributions.Categorical(logits=inputs[0][:, 0] @ inputs[1].T / 0.7)
    reduce = {"none": torch.clone, "mean": torch.mean}[reduction]
    expected = with_gradients(reduce(policy.log_prob(labels)), policy.entropy(), *inputs)
    return found, [*expected[:3], expected[3][own]]


def log_probs_and_entropy(folder, cases):
    start(folder)
    from npu_adapter.patches.frameworks.verl import linear_cross_entropy

    linear_cross_entropy._BLOCK_ELEMENTS = 1  # The narrowest blocks, so that there are several.
    return [fused_and_whole(*case) for case in cases]


def test_the_fused_log_probs_and_entropy_are_those_of_the_whole_logits(tmp_path):
    cases = [
        (torch.float32, "none", True),
        (torch.float32, "mean", False),
        (torch.bfloat16, "none", True),
    ]
    for rank in on_npu(log_probs_and_entropy, tmp_path, cases, world=2):
        for (dtype, *_), pairs in zip(cases, rank, strict=True):
            tolerance = 1e-5 if dtype == torch.float32 else 2e-2
            for found, expected in zip(*pairs, strict=True):
                assert (found - expected).abs().max() < tolerance * expected.abs().max()


def gradients_with_and_without_logits(folder):
    start(folder)
    from verl.models.mcore.model_forward_fused import patch_fused_forward
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    trainer = gpt.Trainer(gpt.Job(tp=2))
    model = trainer.build_gpt().npu()
    inputs = trainer.model_inputs(trainer.micro_batches()[0])
    expected = torch.autograd.grad(model(**inputs).sum(), list(model.parameters()))

    for _ in range(2):
        patch_fused_forward(model)
    hidden = []
    model.decoder.register_forward_hook(lambda module, given, output: hidden.append(output))
    model(**inputs)
    head = model.output_layer.weight, inputs["labels"], 1.0, "sum", dist.group.WORLD
    loss = -linear_cross_entropy(hidden[0], *head)[0]
    return torch.autograd.grad(loss, list(model.parameters())), expected


def test_without_sequence_parallelism_the_decoder_gets_every_ranks_gradient(tmp_path):
    for found, expected in on_npu(gradients_with_and_without_logits, tmp_path, world=2):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def held_by_tables(folder):
    start(folder)
    from verl.utils.megatron_utils import offload_megatron_model_to_cpu

    from npu_adapter.acceptance.job import Job, Trainer

    trainer = Trainer(Job(spec="te", dtype=torch.bfloat16))
    held = []
    for step in (
        gc.collect,
        trainer.passes,
        lambda: offload_megatron_model_to_cpu([trainer.model]),
    ):
        step()
        gc.collect()
        held.append(torch.npu.memory_allocated())
    return held


def test_an_offload_frees_the_mask_and_the_rotary_tables(tmp_path):
    [(before, trained, offloaded)] = on_npu(held_by_tables, tmp_path)
    assert offloaded == before < trained
