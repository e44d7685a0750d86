"""Reference: float64 torch, since upstream has no 2D norm."""

import contextlib
import copy
import functools
import itertools
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, transformer_config
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.tp_2d import counted_collectives, grid

KINDS = ["LayerNorm", "RMSNorm"]
GRIDS = [(2, 2), (1, 4), (4, 1)]
HIDDEN, ROWS, EPS = 1024, 8, 1e-5
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# The input's dtype and mean, the weight's dtype, and whether gamma is zero-centred.
INPUTS = [
    (FP32, 0, FP32, False),
    (FP32, 0, FP32, True),
    (FP32, 1000, FP32, False),
    (BF16, 10, BF16, False),
    (BF16, 30, BF16, False),
    (BF16, 30, BF16, True),
    (BF16, 30, FP32, False),
    (FP16, 30, FP16, False),
    (FP16, 1000, FP16, False),
]


def build(kind, x, y, hidden=HIDDEN, **settings):
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    config = transformer_config(Job(config={"normalization": kind, **settings}))
    config.tp_2d, config.tp_x, config.tp_y = True, x, y
    return WrappedTorchNorm(config=config, hidden_size=hidden, eps=EPS).to(device())


def samples(dtype, mean, weight_dtype, zero_centered):
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, ROWS, 2, HIDDEN, generator=generator)
    weight, bias = torch.randn(2, HIDDEN, generator=generator) * 0.1
    # The shards' means differ, so the merge of their statistics matters.
    x += mean + torch.linspace(-1, 1, HIDDEN)
    weight += not zero_centered
    return x.to(dtype), dy.to(dtype), weight.to(weight_dtype), bias.to(weight_dtype)


def torch_norm(kind, case, dtype):
    x, dy, weight, bias = (t.to(dtype).requires_grad_() for t in samples(*case))
    gamma = weight + case[-1]
    if kind == "RMSNorm":
        y = functional.rms_norm(x, (HIDDEN,), gamma, EPS)
    else:
        y = functional.layer_norm(x, (HIDDEN,), gamma, bias, EPS)
    y.backward(dy)
    return {"y": y.detach(), "x": x.grad, "weight": weight.grad, "bias": bias.grad}


def torch_norms():
    """In float64, and in the case's own dtype."""
    return {
        (kind, case): [torch_norm(kind, case, dtype) for dtype in (torch.float64, case[0])]
        for kind, case in itertools.product(KINDS, INPUTS)
    }


@pytest.fixture(scope="module")
def references():
    return on_reference(torch_norms, init=False)[0]


def one_case(kind, shape, case):
    (j, i), (x_size, y_size) = divmod(dist.get_rank(), shape[0]), shape
    x, dy, weight, bias = (t.chunk(y_size, -1)[j].to(device()) for t in samples(*case))
    x, dy = x.chunk(x_size)[i].clone().requires_grad_(), dy.chunk(x_size)[i]
    norm = build(kind, *shape, layernorm_zero_centered_gamma=case[-1]).to(weight.dtype)
    initial = norm.weight.unique().tolist()
    norm.load_state_dict({"weight": weight, **({"bias": bias} if kind == "LayerNorm" else {})})
    before = x.detach().clone(), dy.clone()
    with counted_collectives() as forward:
        y = norm(x)
    with counted_collectives() as backward:
        y.backward(dy)
    return {
        "tensors": {"y": y, "x": x.grad, **{n: p.grad for n, p in norm.named_parameters()}},
        "class": type(norm).__name__,
        "initial": initial,
        "collectives": (len(forward), len(backward)),
        "inputs kept": torch.equal(x, before[0]) and torch.equal(dy, before[1]),
    }


def all_cases():
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(4)
    return {case: one_case(*case) for case in itertools.product(KINDS, GRIDS, INPUTS)}


@functools.cache
def results():
    return on_npu(all_cases, world=4)


def of_every_rank(field):
    return {case: [rank[case][field] for rank in results()] for case in results()[0]}


def assembled(tiles, name, x_size):
    columns = [[tile[name] for tile in tiles[r : r + x_size]] for r in range(0, 4, x_size)]
    if name in ("weight", "bias"):
        return torch.cat([sum(part.double() for part in column) for column in columns])
    return torch.cat([torch.cat(column) for column in columns], -1).double()


@pytest.mark.parametrize("case", INPUTS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_as_accurate_as_torch_at_a_large_mean(references, kind, case):
    exact, torchs = references[kind, case]
    for shape in GRIDS:
        tiles = of_every_rank("tensors")[kind, shape, case]
        assert (tiles[0]["y"].dtype, tiles[0]["weight"].dtype) == (case[0], case[2])
        for name in tiles[0]:
            error = (assembled(tiles, name, shape[0]) - exact[name]).abs().max()
            # In fp32 the order of the sums decides; in half precision the last rounding does.
            slack = 3 if case[0] == FP32 or name in ("weight", "bias") else 1.05
            assert error <= slack * (torchs[name] - exact[name]).abs().max(), (shape, name)


def test_the_config_picks_the_norm_and_its_initial_gamma():
    for (kind, _, case), classes in of_every_rank("class").items():
        assert classes == [f"{kind}2D"] * 4
        assert of_every_rank("initial")[kind, _, case] == [[0.0 if case[-1] else 1.0]] * 4


def test_the_input_is_not_changed_in_place():
    assert all(all(kept) for kept in of_every_rank("inputs kept").values())


def test_one_collective_each_way():
    for (_, (_, y_size), _), counts in of_every_rank("collectives").items():
        assert counts == [(1, 1) if y_size > 1 else (0, 0)] * 4


def normalises(norm):
    """Every row is [0, 0, 2, 2], of which this rank holds one half."""
    j = dist.get_rank() % 4 // 2
    y = norm(torch.full((3, 2), 2.0 * j, device=device()))
    return torch.allclose(y.cpu(), torch.tensor(2.0 * j - 1), atol=1e-4)


@contextlib.contextmanager
def mindspeed_groups():
    """Stands in for MindSpeed's parallel_state_2d, and gives the y-group that it has made."""
    rank, name = dist.get_rank(), "mindspeed.core.tensor_parallel.tp_2d.parallel_state_2d"
    x_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    y_group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    sys.modules[name] = types.SimpleNamespace(
        get_tensor_model_parallel_group_for_nd1_dim1=lambda check_initialized=True: x_group,
        get_tensor_model_parallel_group_for_nd1_dim2=lambda check_initialized=True: y_group,
    )
    yield y_group
    del sys.modules[name]


def groups_and_refusals():
    from megatron.core import parallel_state

    found = {"too early": error_of(build, "LayerNorm", 2, 2)}
    parallel_state.initialize_model_parallel(4)
    # Rank 0 belongs to one group more than its peers, and one y-group builds no norm at all.
    dist.new_group([0])
    found["some ranks"] = dist.get_rank() % 2 == 1 or normalises(build("LayerNorm", 2, 2, 4))
    total = torch.ones(1, device=device())
    dist.all_reduce(total, group=dist.new_group([0, 1, 2, 3]))
    found["later groups"] = total.item() == 4
    found["copied"] = normalises(copy.deepcopy(build("LayerNorm", 2, 2, 4)))
    found["product"] = error_of(build, "LayerNorm", 2, 3)
    found["not a number"] = error_of(build, "LayerNorm", "2", 2)
    found["hidden"] = error_of(build, "RMSNorm", 1, 4, 30)
    found["unsplit"] = error_of(build("RMSNorm", 2, 2), torch.ones(HIDDEN, device=device()))

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(4)
    with mindspeed_groups() as y_group, counted_collectives() as calls:
        works = normalises(build("LayerNorm", 2, 2, 4))
    found["mindspeed"] = works and [call.group for call in calls] == [y_group]

    parallel_state.destroy_model_parallel()
    found["model"] = error_of(whole_model)
    return found


def whole_model():
    class WithAttributes(Trainer):
        def build_gpt(self):
            vars(self.config).update(grid(2, 1))
            return super().build_gpt()

    WithAttributes(Job(tp=2, pp=2))


@functools.cache
def without_the_tp_2d_patch():
    return on_npu(groups_and_refusals, world=4, disable=["tp_2d"])


@pytest.mark.parametrize("case", ["some ranks", "later groups", "copied", "mindspeed"])
def test_groups_need_no_setup_and_disturb_no_others(case):
    assert [rank[case] for rank in without_the_tp_2d_patch()] == [True] * 4


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("too early", "Call initialize_model_parallel first"),
        ("product", "tp_x (2) times tp_y (3) is 6, but the tensor-parallel size is 4"),
        ("not a number", "tp_x is '2'"),
        ("hidden", "hidden_size (30) over tp_y (4)"),
        ("unsplit", "takes 512 of 1024 hidden values on each rank, but got 1024"),
        ("model", "NPU_ADAPTER_DISABLE=tp_2d"),
    ],
)
def test_refusals_come_on_every_rank(case, message):
    for rank in without_the_tp_2d_patch():
        assert rank[case].startswith("UnsupportedError") and message in rank[case]
