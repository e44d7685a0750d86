"""Reference: the Hadamard transform by its definition; and stock Megatron's dense MLA, which sparse
attention equals once the indexer may pick every key."""

import pytest
import torch

from tests.support import specs
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.16")

LATENT = {k: v for k, v in specs.MODELS["mla"].config.items() if "moe" not in k}
DENSE = specs.MODELS["mla"].but(dtype=torch.bfloat16, config={**LATENT, "qk_layernorm": False})


def sparse(**settings):
    indexer = {"dsa_indexer_n_heads": 2, "dsa_indexer_head_dim": 8, "dsa_indexer_topk": 16}
    settings = {**indexer, "dsa_indexer_loss_coeff": 0.0, **settings}
    return specs.configured(DENSE.but(spec="te"), experimental_attention_variant="dsa", **settings)


class Trainer(specs.Trainer):
    def layer_spec(self):
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
        from megatron.core.models.gpt import gpt_layer_specs

        from tests.support import stock_mends

        if not self.config.experimental_attention_variant:
            stock_mends.let_latent_attention_run()
            return gpt_layer_specs.get_gpt_decoder_block_spec(self.config, False, "RMSNorm")
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            multi_latent_attention=True
        )
        attention = variants.get_dsa_module_spec_for_backend(self.config, TESpecProvider())
        spec.submodules.self_attention = attention
        return spec


def train(job):
    trainer = Trainer(job)
    run = trainer.run(job.steps)
    named = trainer.gpt.named_parameters()
    indexer = [p for name, p in named if "indexer" in name and p.requires_grad]
    return run, [float(parameter.main_grad.norm()) for parameter in indexer]


def transform(size):
    from npu_adapter.ops.hadamard import hadamard_transform

    x = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    on_device = x.to(device()).requires_grad_()
    y = hadamard_transform(on_device, scale=0.5)
    return x, y, torch.autograd.grad(y, on_device, on_device.detach())[0]


@pytest.mark.parametrize("size", [8, 12])
def test_the_transform_and_its_gradient(size):
    x, y, gradient = on_npu(transform, size)[0]
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    torch.testing.assert_close([y, gradient], [x @ torch.tensor(signs) * 0.5] * 2)


@pytest.mark.feature("Sparse attention")
def test_with_every_key_it_trains_as_dense_attention_and_with_few_it_trains_its_indexer():
    expected, _ = on_reference(train, DENSE)[0]
    assert_same_run(on_npu(train, sparse())[0][0], expected, 1e-2, relative=True)
    run, indexer = on_npu(train, sparse(dsa_indexer_topk=2, dsa_indexer_loss_coeff=1.0))[0]
    assert run["losses"] != pytest.approx(expected["losses"], rel=1e-3)
    assert indexer and all(0 < norm < float("inf") for norm in indexer)


def test_selective_recomputation_changes_no_result():
    job = sparse(dsa_indexer_topk=2, dsa_indexer_loss_coeff=1.0)
    selective = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    run, indexer = on_npu(train, specs.configured(job, **selective))[0]
    expected, expected_indexer = on_npu(train, job)[0]
    assert_same_run(run, expected)
    assert indexer == pytest.approx(expected_indexer)


def train_in_fp32():
    """Megatron rotates only bf16. With every key picked, the indexer's rounding changes nothing."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    rotate = dsa.rotate_activation
    dsa.rotate_activation = lambda x: rotate(x.bfloat16()).float()
    return train(sparse().but(dtype=torch.float32))


def test_with_every_key_it_matches_dense_attention_in_fp32():
    expected, _ = on_reference(train, DENSE.but(dtype=torch.float32))[0]
    assert_same_run(on_npu(train_in_fp32)[0][0], expected, 1e-5, relative=True)


def train_without_the_patch():
    import npu_adapter

    npu_adapter.undo("sparse_attention")
    train(sparse())


def test_off_it_is_refused():
    with pytest.raises(RankFailure, match="--experimental-attention-variant"):
        on_npu(train_without_the_patch)
