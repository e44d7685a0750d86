"""npu_adapter.parallel's FSDP2 helpers on a plain torch model, against its unsharded run."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.errors import error_of
from tests.support.fsdp import (
    PLAN,
    Toy,
    adam,
    batch_of,
    mesh_of,
    run_cases,
    sharded,
    train,
    unsharded,
)
from tests.support.ranks import on_npu

pytestmark = pytest.mark.slow


def resharded_blocks(model):
    """After a forward pass, which blocks have given their whole parameters up again."""
    model(**{name: value.to("npu") for name, value in batch_of(0).items()})
    return [hasattr(block.mlp[0].weight, "placements") for block in model.blocks]


# Four ranks.


def meshes():
    from npu_adapter.parallel import build_mesh, data_share

    mesh = mesh_of(tensor=2)
    return {
        "mesh": (mesh.device_type, mesh.mesh_dim_names, mesh.shape),
        "shares": [data_share(mesh_of(**s)) for s in ({"tensor": 2}, {"replicate": 2})],
        "errors": [
            error_of(build_mesh, **sizes)
            for sizes in ({"tensor": 3}, {"shard": 2}, {"context": 0}, {"tensor": 2.0})
        ],
    }


def sequence_and_loss_parallel():
    model, mesh = sharded(Toy(tied=True), {"tensor": 2}, plan=PLAN, sequence_parallel=True)
    lengths = []
    model.blocks[1].first_norm.register_forward_hook(lambda m, a, out: lengths.append(out.shape[1]))
    figures = train(model, mesh, loss_parallel=True)
    inside = model.logits.to_local().shape[-1]
    resharded_blocks(model)
    tied = model.head.weight is model.embedding.weight
    return figures, set(lengths), inside, model.logits.shape[-1], tied


def replicas_seeded_apart_in_zigzag():
    # Ranks 0 and 1 hold the first replica's shards.
    model = Toy(order="zigzag", seed=dist.get_rank() // 2)
    return train(*sharded(model, {"replicate": 2, "context": 2}))


def pipeline_stages():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    from npu_adapter.parallel import clip_grad_norm_

    mesh = mesh_of(pipeline=2, tensor=2)
    whole = gradients_of_stage(mesh.get_local_rank("pp"))

    def parameters():
        gradients = [
            whole[0].to("npu"),
            distribute_tensor(whole[1], mesh["tp"], [Shard(0)]),
            distribute_tensor(whole[2], mesh["dp_shard", "tp"], [Shard(0), Replicate()]),
            DTensor.from_local(whole[3].to("npu") / 2, mesh["tp"], [Partial()]),
            distribute_tensor(whole[4], mesh["tp"], [Shard(0)]),
        ]
        result = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
        for parameter, gradient in zip(result, gradients, strict=True):
            parameter.grad = gradient
        return result

    norms = [clip_grad_norm_(parameters(), 1, mesh, order).item() for order in (1, 2, math.inf)]
    clip_grad_norm_(clipped := parameters(), 1, mesh)
    model, _ = sharded(Toy(), {"pipeline": 2})
    return norms, [clipped[0].grad, clipped[3].grad.full_tensor()], resharded_blocks(model)


def gradients_of_stage(stage):
    generator = torch.Generator().manual_seed(stage)
    return [torch.randn(rows, 3, generator=generator) for rows in (2, 5, 4, 2, 1)]


def refusals():
    from npu_adapter.parallel import training_context

    def refused(model=None, sizes=None, **options):
        model = model or Toy()
        before = dict(model.named_parameters())
        error = error_of(sharded, model, sizes or {"tensor": 2}, **{"plan": PLAN, **options})
        assert all(parameter is before[name] for name, parameter in model.named_parameters())
        return error

    def in_context(model, batch):
        mesh = mesh_of(replicate=2, context=2)
        return error_of(training_context(model, mesh, batch).__enter__)

    two_stacks = Toy()
    two_stacks.encoder = Toy().blocks
    odd = {name: value[:, :7].to("npu") for name, value in batch_of(0).items()}
    by_sequence, _ = sharded(Toy(), {"tensor": 2}, plan=PLAN, sequence_parallel=True)
    return {
        "3 query or key-value heads": refused(Toy(width=12)),
        "has no plan": refused(plan=None),
        "'blocks.*.typo' names no module": refused(plan={**PLAN, "blocks.*.typo": "colwise"}),
        "'columns' cannot split head": refused(plan={**PLAN, "head": "columns"}),
        "out_features=37": refused(plan={**PLAN, "head": "colwise"}),
        "one tied weight": refused(Toy(tied=True), plan={"head": "colwise_gather_output"}),
        "does not split attention": refused(plan={"head": PLAN["head"]}, sequence_parallel=True),
        "several stacks": refused(two_stacks, sequence_parallel=True),
        "Use 'full', 'selective'": refused(activation_checkpointing=True),
        "no backend of torch.compile": refused(compile_backend="fast"),
        "param_dtype=torch.float64": refused(param_dtype=torch.float64),
        "blocks must be submodules": refused(blocks=[nn.Linear(1, 1)]),
        "blocks=[]": refused(nn.Linear(4, 4)),
        "sharded already": refused(by_sequence),
        "cannot share 7 tokens": error_of(by_sequence, **odd),
        "DistributedAttention": in_context(Toy(), batch_of(0)),
        "multiple of 4": in_context(Toy(order="zigzag"), odd),
        "Pass a dict": in_context(Toy(), odd["labels"]),
    }


@pytest.fixture(scope="module")
def four():
    cases = [meshes, sequence_and_loss_parallel, replicas_seeded_apart_in_zigzag]
    return run_cases([*cases, pipeline_stages, refusals], 4)


def test_the_mesh_is_on_the_npu_and_checked_against_the_world(four):
    first = four[meshes][0]
    assert first["mesh"] == ("npu", ("pp", "dp_replicate", "dp_shard", "cp", "tp"), (1, 1, 2, 1, 2))
    assert [rank["shares"] for rank in four[meshes]] == [[(r // 2, 2), (r, 4)] for r in range(4)]
    wanted = ["3 ranks, but the job has 4", "2 ranks, but the job has 4", "context=0", "tensor=2.0"]
    for text, error in zip(wanted, first["errors"], strict=True):
        assert text in error


def test_sequence_and_loss_parallelism_with_a_tied_uneven_vocabulary(four):
    for rank, (figures, lengths, inside, outside, tied) in enumerate(
        four[sequence_and_loss_parallel]
    ):
        assert figures == unsharded(tied=True)
        assert (lengths, inside, outside, tied) == ({4}, 19 - rank % 2, 37, True)


def test_context_parallelism_keeps_the_attentions_order_and_replicas_start_equal(four):
    assert four[replicas_seeded_apart_in_zigzag] == (unsharded(),) * 4


def test_clipping_counts_each_gradient_once_across_stages_shards_and_copies(four):
    everything = torch.cat([*gradients_of_stage(0), *gradients_of_stage(1)]).flatten()
    for rank, (norms, clipped, _) in enumerate(four[pipeline_stages]):
        assert norms == pytest.approx([everything.norm(p).item() for p in (1, 2, math.inf)])
        own = gradients_of_stage(rank // 2)
        torch.testing.assert_close(clipped, [own[i] / everything.norm() for i in (0, 3)])


def test_pipeline_stages_never_reshard(four):
    assert four[pipeline_stages][0][2] == [False, False]


def test_bad_requests_are_refused_before_the_model_is_changed(four):
    for wanted, error in four[refusals][0].items():
        assert error and error.startswith("UnsupportedError") and wanted in error


# Two ranks.


def recomputation():
    from torch.utils._python_dispatch import TorchDispatchMode

    from npu_adapter.checkpoint import to_cpu

    class Counter(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.names.append(op.name())
            return op(*args, **(kwargs or {}))

    results = {}
    torch.set_deterministic_debug_mode("error")
    for mode in (None, "full", "selective"):
        model, _ = sharded(Toy(dropout=0.5), activation_checkpointing=mode)
        loss = model(**{name: value.to("npu") for name, value in batch_of(0).items()})
        with Counter() as counter:
            loss.backward()
        gradients = to_cpu({name: p.grad for name, p in model.named_parameters()})
        forward_operators = ("aten::gelu", "npu::npu_fusion_attention_v3")
        results[mode] = gradients, [counter.names.count(name) for name in forward_operators]
    torch.set_deterministic_debug_mode("default")
    return results


def mixed_precision():
    model, mesh = sharded(Toy(), param_dtype=torch.bfloat16)
    figures = train(model, mesh)
    dtypes = model.logits.dtype, model.head.weight.dtype
    return figures, dtypes, resharded_blocks(model)


def offloaded():
    from npu_adapter.checkpoint import to_cpu

    model, mesh = sharded(Toy(), cpu_offload=True)
    figures = train(model, mesh)
    return figures, model.head.weight.to_local().device.type, to_cpu(model.head.weight)


def styles_shared_between_modules():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    rows = RowwiseParallel()
    plan = {"blocks.*.mlp.0": ColwiseParallel(), "blocks.*.mlp.2": rows}
    before = dict(vars(rows))
    return train(*sharded(Toy(), {"tensor": 2}, plan=plan)), vars(rows) == before


def dropout_on_ranks_seeded_apart():
    model, mesh = sharded(Toy(dropout=0.5), {"tensor": 2}, plan=PLAN)
    torch.manual_seed(dist.get_rank())
    return train(model, mesh)


def mostly_prompt(step):
    """In the first step, the first half of the sequence has no label at all."""
    batch = batch_of(step)
    batch["labels"][:, : 4 - step] = -100
    return batch


def uneven_labels():
    model, mesh = sharded(Toy(order="contiguous"), {"context": 2}, activation_checkpointing="full")
    return train(model, mesh, batches=mostly_prompt)


def premultiplied_sum():
    model, _ = sharded(nn.Linear(1, 2, bias=False), blocks=[])
    model.set_gradient_divide_factor(4)
    model(torch.full((1, 1), 2.0 + 2 * dist.get_rank(), device="npu")).sum().backward()
    return model.weight.grad.to_local().item()


def broken_compiler():
    def backend(graph, inputs):
        raise ModuleNotFoundError("No module named 'triton'")

    model, _ = sharded(
        nn.Sequential(block := nn.Sequential(nn.Linear(2, 2))),
        **{"blocks": [block], "compile_backend": backend},
    )
    return error_of(model, torch.ones(1, 2, device="npu"))


@pytest.fixture(scope="module")
def two():
    cases = [recomputation, mixed_precision, offloaded, styles_shared_between_modules]
    cases += [dropout_on_ranks_seeded_apart, uneven_labels]
    return run_cases([*cases, premultiplied_sum, broken_compiler], 2)


@pytest.mark.parametrize(("mode", "repeated"), [("full", [2, 2]), ("selective", [2, 0])])
def test_recomputation_gives_the_same_gradients_with_dropout(two, mode, repeated):
    results = two[recomputation][0]
    torch.testing.assert_close(results[mode][0], results[None][0], rtol=0, atol=0)
    assert (results[None][1], results[mode][1]) == ([0, 0], repeated)


def test_tensor_ranks_drop_the_same_activations_whatever_their_seeds(two):
    first, second = two[dropout_on_ranks_seeded_apart]
    assert first == second != unsharded()


def test_parts_of_a_sequence_count_by_their_labels(two):
    assert two[uneven_labels] == (pytest.approx(train(Toy(), batches=mostly_prompt), rel=1e-4),) * 2


def test_mixed_precision_computes_in_bf16_on_fp32_shards(two):
    figures, dtypes, _ = two[mixed_precision][0]
    assert dtypes == (torch.bfloat16, torch.float32)
    assert figures == pytest.approx(train(Toy()), rel=2e-2)


def test_only_the_last_block_stays_whole_after_forward(two):
    assert two[mixed_precision][0][2] == [True, False]


def test_offloaded_shards_train_clip_and_gather(two):
    train(whole := Toy())
    for figures, device, weight in two[offloaded]:
        assert (figures, device) == (unsharded(), "cpu")
        torch.testing.assert_close(weight, whole.head.weight.detach(), rtol=0, atol=1e-4)


def test_a_plans_style_objects_are_not_changed_by_use(two):
    assert two[styles_shared_between_modules] == ((unsharded(), True),) * 2


def test_gradients_scaled_by_a_premultiplied_sum(two):
    assert two[premultiplied_sum] == (1.5, 1.5)


def test_a_compiler_that_fails_at_the_first_call_is_named(two):
    error = two[broken_compiler][0]
    assert error.startswith("UnsupportedError") and "No module named 'triton'" in error


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return backend


def compiled_blocks():
    options = {"activation_checkpointing": "full", "compile_backend": counting(graphs := [])}
    full = train(*sharded(Toy(), **options))
    options = {"activation_checkpointing": "selective", "compile_backend": "aot_eager"}
    selective = train(*sharded(Toy(), {"tensor": 2}, plan=PLAN, sequence_parallel=True, **options))
    return full, selective, len(graphs)


def test_compiled_blocks_share_one_graph_and_train_alike():
    assert on_npu(compiled_blocks, world=2) == [(unsharded(), unsharded(), 1)] * 2


def compiled_backward():
    model, backend = Toy(layers=0), counting(graphs := [])
    model, mesh = sharded(model, blocks=[model.head])
    optimizer, figures, counts = adam(model), [], []
    for step in range(3):
        figures += train(model, mesh, [step], optimizer, compiled_autograd=backend)
        counts.append(len(graphs))
    return figures, counts


def test_compiled_autograd_trains_alike_and_is_not_compiled_anew_each_step():
    for figures, counts in on_npu(compiled_backward, world=2):
        assert figures == unsharded(layers=0)
        assert 0 < counts[1] == counts[2], counts
