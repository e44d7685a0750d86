"""npu_adapter.checkpoint: real saves and loads, between FSDP2's layouts and Megatron's."""

import io

import pytest
import torch
import torch.distributed as dist

from tests.support import gpt
from tests.support.checkpoints import failure_of
from tests.support.errors import error_of
from tests.support.fsdp import load, run_cases, save
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.15")  # Earlier releases hold no uneven shards.


def stored_shapes(folder):
    from torch.distributed.checkpoint import FileSystemReader

    entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key: tuple(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}


# Every layout, saved on four ranks.


def whole(rows, dtype=torch.float32):
    return torch.arange(1, rows * 3 + 1).view(rows, 3).to(dtype)


WHOLES = {
    "even": whole(8),
    "uneven": whole(5),
    "with_empty_shards": whole(1),
    "columns": whole(2, torch.bfloat16),
    "replicated_then_sharded": whole(5),
    "sharded_then_replicated": whole(5, torch.float64),
    "replicated_twice": whole(2, torch.bool),
    "sharded_twice": whole(7),
    "rows_and_columns": whole(3),
    "partial": whole(5),
    "fsdp_over_tp": whole(9),
    "interleaved": whole(16),
    "several_local_shards": whole(5),
    "plain": whole(2, torch.int64),
    "scalar": torch.tensor(7.0),
}


def laid_out(scale):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    from npu_adapter.parallel import build_mesh, parallelize

    line, square = init_device_mesh("npu", (4,)), init_device_mesh("npu", (2, 2))
    values = {name: (value * scale).to(value.dtype) for name, value in WHOLES.items()}
    placements = {
        "even": [Shard(0)],
        "uneven": [Shard(0)],
        "with_empty_shards": [Shard(0)],
        "columns": [Shard(1)],
        "replicated_then_sharded": [Replicate(), Shard(0)],
        "sharded_then_replicated": [Shard(0), Replicate()],
        "replicated_twice": [Replicate(), Replicate()],
        "sharded_twice": [Shard(0), Shard(0)],
        "rows_and_columns": [Shard(1), Shard(0)],
        "interleaved": [_StridedShard(0, split_factor=2)],
    }
    state = {
        name: distribute_tensor(
            values[name].to("npu"), line if len(ways) == 1 else square, ways, src_data_rank=None
        )
        for name, ways in placements.items()
    }
    state["partial"] = DTensor.from_local(values["partial"].to("npu") / 4, line, [Partial()])

    layer = torch.nn.Sequential(torch.nn.Linear(3, 9, bias=False))
    layer[0].weight.data.copy_(values["fsdp_over_tp"])
    parallelize(layer, build_mesh(tensor=2), plan={"0": "colwise_gather_output"}, blocks=[])
    state["fsdp_over_tp"] = layer[0].weight.detach()

    rank, rows = dist.get_rank(), values["several_local_shards"].to("npu")
    own = {0: [(0, 1), (3, 5)], 1: [(1, 3)]}.get(rank, [])
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(rows[a:b].clone(), [a, 0], rank)
        for a, b in own
    ]
    state["several_local_shards"] = sharded_tensor.init_from_local_shards(shards, 5, 3)
    return {**state, "plain": values["plain"].to("npu"), "scalar": values["scalar"]}


def objects(scale):
    return {
        "a": {"b": {3: torch.full((2,), float(scale))}, "empty": {}},
        "mixed": [torch.full((1,), float(scale)), "text" * scale, (scale, None)],
        "bytes": io.BytesIO(b"\0\1" * scale),
        "own": {f"rank{dist.get_rank()}": dist.get_rank() * scale},
    }


def every_layout(folder):
    from npu_adapter.checkpoint import from_megatron, to_cpu, to_megatron

    folder = folder / "layouts"
    state = {"tensors": laid_out(1), **objects(1)}
    before = dict(state["tensors"])
    save(to_megatron(state, prefix="run."), folder)
    assert all(state["tensors"][name] is value for name, value in before.items())

    like = {"tensors": laid_out(0), **objects(0)}
    restored = from_megatron(load(to_megatron(like, prefix="run."), folder), like)
    kinds = [
        [
            (type(value), getattr(value, "placements", None))
            for n, value in s.items()
            if n != "partial"
        ]
        for s in (restored["tensors"], before)
    ]
    assert kinds[0] == kinds[1]
    assert restored.pop("bytes").getvalue() == b"\0\1"
    return to_cpu(before), to_cpu(restored)


def read_whole(folder):
    """With stock Megatron alone."""
    from megatron.core.dist_checkpointing import load_plain_tensors

    return load_plain_tensors(str(folder))


def mistakes(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from npu_adapter.checkpoint import from_megatron, to_megatron

    rank, line = dist.get_rank(), init_device_mesh("npu", (4,))
    local = torch.ones(2 if rank else 1, device="npu")
    miscut = DTensor.from_local(local, line, [Shard(0)], shape=(8,), stride=(1,))
    part = DTensor.from_local(torch.ones(2, device="npu"), line, [Shard(0)])
    one = {"w": torch.ones(2)}
    return {
        "on rank 0, a DTensor of shape [8]": error_of(to_megatron, {"w": miscut}),
        "Make it a DTensor": error_of(to_megatron, {"w": local}),
        "hold 6 values": error_of(to_megatron, {"w": part} if rank else {}),
        "stored as a.b": error_of(to_megatron, {"a.b": 1, "a": {"b": 2}}),
        "Pass a state dict": error_of(to_megatron, torch.nn.Linear(1, 1)),
        "w is missing": error_of(from_megatron, {}, one),
        "w has not been loaded": error_of(from_megatron, to_megatron(one), one),
        "w has other shards": error_of(from_megatron, {"w": torch.ones(3)}, one),
    }


def unequal_copies(folder):
    from npu_adapter.checkpoint import from_megatron, to_megatron

    rank, folder = dist.get_rank(), folder / "copies"
    equal = {"w": torch.ones(2, device="npu"), "settings": [{"a": 1, "b": {"x", "y"}}]}
    differing = {
        "w": {"w": torch.full((2,), 1.0 + (rank == 3), device="npu")},
        "groups": {"groups": [{"lr": rank}]} if rank < 2 else {"w": torch.ones(2)},
    }
    errors = {n: error_of(save, to_megatron(state), folder) for n, state in differing.items()}
    save(to_megatron({**equal, "settings": [{"b": {"y", "x"}, "a": 1}]} if rank else equal), folder)
    # A load overwrites, so its input may differ.
    like = {"w": torch.full((2,), float(rank), device="npu"), "settings": rank}
    loaded = from_megatron(load(to_megatron(like), folder), like)
    return errors, loaded["w"].tolist(), loaded["settings"]


def layer_keys(folder):
    from npu_adapter.checkpoint import to_megatron

    def described(state, **options):
        shards = to_megatron(state, **options).values()
        return [(s.key, s.global_shape, s.global_offset) for s in shards]

    stage = {f"decoder.layers.{dist.get_rank()}.w": torch.ones(2)}
    unlike = {"decoder.layers.0.w": torch.ones(2), "decoder.layers.1.w": torch.ones(3)}
    return described(stage), described(stage, fold_layers=False), described(unlike)


# A Megatron GPT.

JOB = gpt.Job()


def megatron_gpt(tp, vocabulary):
    from megatron.core.models.gpt import gpt_layer_specs

    gpt.start_megatron(tp)
    config = gpt.transformer_config(JOB.but(tp=tp))
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    job = JOB.but(vocabulary=vocabulary)
    return gpt.gpt_model(job, config, spec, parallel_output=False).to(device())


@torch.no_grad()
def logits_of(model):
    tokens = torch.arange(JOB.sequence, device=device())[None] * 3
    future = torch.ones(JOB.sequence, JOB.sequence, dtype=torch.bool, device=device()).triu(1)
    return model.eval()(tokens, None, future[None, None])


def sharded_gpt(vocabulary, fill):
    from npu_adapter.parallel import build_mesh, parallelize

    model = megatron_gpt(1, vocabulary)
    if fill:
        gpt.fill_weights(model)
    return parallelize(model, build_mesh())


def save_gpt_under_fsdp(folder):
    from npu_adapter.checkpoint import to_megatron

    model = sharded_gpt(61, fill=True)
    state = model.state_dict()
    converted = to_megatron(state)
    memory = [
        (shard.data.data_ptr(), shard.data.numel())
        == (state[name].to_local().data_ptr(), state[name].to_local().numel())
        for name, shard in converted.items()
        if name.endswith("weight")
    ]
    save(converted, folder / "from_fsdp")
    return logits_of(model), list(converted) == list(state), memory


def load_and_save_under_tp(folder):
    model = megatron_gpt(2, 64)

    def sharded():
        return model.sharded_state_dict(metadata=gpt.checkpoint_metadata())

    model.load_state_dict(load(sharded(), folder / "from_fsdp"))
    loaded = logits_of(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.25)
    save(sharded(), folder / "from_tp")
    return loaded, logits_of(model)


def load_gpt_under_fsdp(folder):
    from megatron.core import parallel_state

    from npu_adapter.checkpoint import from_megatron, to_megatron

    model = sharded_gpt(70, fill=False)
    like = model.state_dict()
    assert "shape" in failure_of(load, to_megatron(like), folder / "from_tp").lower()
    resizing = to_megatron(like, resize_vocabulary=True)
    model.load_state_dict(from_megatron(load(resizing, folder / "from_tp"), like))
    logits = logits_of(model)
    parallel_state.destroy_model_parallel()
    return logits, error_of(to_megatron, megatron_gpt(2, 64).state_dict())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("conversion")


@pytest.fixture(scope="module")
def four(folder):
    return run_cases(
        [every_layout, mistakes, unequal_copies, layer_keys, save_gpt_under_fsdp], 4, folder
    )


@pytest.fixture(scope="module")
def under_tp(four, folder):
    return on_reference(load_and_save_under_tp, folder, world=2)[0]


def test_to_cpu_gives_the_whole_tensor_on_every_rank(four):
    for gathered, _ in four[every_layout]:
        torch.testing.assert_close(gathered, WHOLES, rtol=0, atol=0)


def test_every_layout_and_object_comes_back(four):
    for rank, (_, restored) in enumerate(four[every_layout]):
        torch.testing.assert_close(restored["tensors"], WHOLES, rtol=0, atol=0)
        assert (restored["a"]["b"][3].tolist(), restored["a"]["empty"]) == ([1, 1], {})
        assert restored["mixed"] == [torch.ones(1), "text", (1, None)]
        assert restored["own"] == {f"rank{rank}": rank}


def test_stock_megatron_reads_the_true_tensors_under_their_nested_names(four, folder):
    (stored,) = on_reference(read_whole, folder / "layouts")
    wanted = {f"run.tensors.{name}": value for name, value in WHOLES.items()}
    wanted |= {"run.a.b.3": torch.ones(2), "run.mixed.0": torch.ones(1)}
    torch.testing.assert_close({key: stored[key] for key in wanted}, wanted, rtol=0, atol=0)


def test_a_mistake_on_one_rank_is_reported_on_all(four):
    for errors in four[mistakes]:
        for wanted, error in errors.items():
            assert error and wanted in error


def test_values_that_differ_by_rank_are_not_saved_from_one(four):
    for errors, *loaded in four[unequal_copies]:
        assert all(f"{name} differs between the ranks" in error for name, error in errors.items())
        assert loaded == [[1, 1], [{"a": 1, "b": {"x", "y"}}]]


def test_layers_fold_across_pipeline_stages_unless_they_differ(four):
    for rank, (folded, numbered, unlike) in enumerate(four[layer_keys]):
        assert folded == [("decoder.layers.w", (4, 2), (rank, 0))]
        assert numbered == [(f"decoder.layers.{rank}.w", (2,), (0,))]
        assert [key for key, *_ in unlike] == ["decoder.layers.0.w", "decoder.layers.1.w"]


def test_conversion_keeps_the_keys_and_gathers_nothing(four):
    for _, same_keys, views_of_own_shards in four[save_gpt_under_fsdp]:
        assert same_keys
        assert views_of_own_shards == [True] * 15


def test_a_gpt_saved_under_fsdp_loads_in_stock_megatron_under_tp(four, under_tp, folder):
    saved, loaded = four[save_gpt_under_fsdp][0][0], under_tp[0]
    torch.testing.assert_close(loaded[..., :61], saved, rtol=0, atol=1e-5)
    assert not loaded[..., 61:].any()
    assert stored_shapes(folder / "from_fsdp").keys() == stored_shapes(folder / "from_tp").keys()


def test_a_gpt_saved_by_stock_megatron_under_tp_loads_under_fsdp(under_tp, folder):
    for loaded, refusal in on_npu(load_gpt_under_fsdp, folder, world=4):
        torch.testing.assert_close(loaded[..., :64], under_tp[1], rtol=0, atol=1e-5)
        assert not loaded[..., 64:].any()
        assert "Use the model's sharded_state_dict()" in refusal
