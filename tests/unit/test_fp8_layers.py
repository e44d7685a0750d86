"""Single layers in FP8 on two ranks, against the reference's three matmuls of the whole layer."""

import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist

from tests.support import fp8, gpt
from tests.support.fp8_jobs import DENSE, in_fp8
from tests.support.kernels import BF16, needs_emulator
from tests.support.ranks import compared_with, on_npu

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]
RULE = {"length": 3, "algorithm": "max", "margin": 1}
CONFIG = {"fp8_amax_history_len": 3, "fp8_amax_compute_algo": "max", "fp8_margin": 1}
SIZES = 1, 6, 0.3, 0.2, 0.1  # Of each micro-batch's values. Delayed scaling clips the second.
# The kind of layer, and the rows of each of its weights.
CASES = {
    "column": ("column", [256]),
    "ragged column": ("column", [42]),
    "column without SP": ("column", [40]),
    "row": ("row", [40]),
    "experts": ("experts", [70, 0, 1, 130]),
    "as many experts as rows": ("experts", [2, 0, 1]),
    "experts without fusion": ("experts", [33, 5]),
    "idle experts": ("experts", [0, 0]),
}
WIDTH = 256


def numbers(case, step):
    counts = CASES[case][1]
    generator = torch.Generator().manual_seed(step)
    x, dy = torch.randn(2, sum(counts), WIDTH, generator=generator) * SIZES[step]
    weights = torch.randn(len(counts), WIDTH, WIDTH, generator=generator) / 16
    return x.to(BF16), dy.to(BF16) / 64, weights.to(BF16)


def build(case, recipe, tp=2):
    from megatron.core.extensions import transformer_engine as te

    kind, counts = CASES[case]
    settings = {"sequence_parallel": tp > 1 and "without SP" not in case, **CONFIG}
    settings["gradient_accumulation_fusion"] = "without fusion" not in case
    config = gpt.transformer_config(in_fp8(DENSE.but(tp=tp), recipe, **settings))
    options = {"config": config, "init_method": config.init_method}
    options |= {"bias": False, "skip_bias_add": False, "is_expert": kind == "experts"}
    if kind == "experts":
        return te.TEGroupedLinear(len(counts), WIDTH, WIDTH, parallel_mode=None, **options)
    return te.TELinear(WIDTH, WIDTH, parallel_mode=kind, **options)


def own(tensor, dim):
    return tensor if dim is None else tensor.chunk(2, dim)[dist.get_rank()]


def splits(case):
    """The dimensions along which two ranks split x, y and the weight."""
    kind, rows = CASES[case][0], None if "without SP" in case else 0
    return {"column": (rows, 1, 0), "row": (1, rows, 1), "experts": (None,) * 3}[kind]


def run_layer(case, recipe, layer=None):
    from megatron.core.fp8_utils import get_fp8_context

    layer, (of_x, of_y, of_weight) = layer or build(case, recipe), splits(case)
    found = []
    for step in range(len(SIZES) if recipe == "delayed" else 2):
        x, dy, values = numbers(case, step)
        for weight, value in zip(layer.parameters(), values, strict=True):
            weight.data.copy_(own(value, of_weight))
            weight.grad, weight.grad_added_to_main_grad = None, False
            weight.main_grad = torch.full_like(weight, 2**-10, dtype=torch.float32)
        x = own(x, of_x).to("npu").requires_grad_()
        with get_fp8_context(layer.config):
            y = layer(x, *[CASES[case][1]] * (CASES[case][0] == "experts"))[0]
        y.backward(own(dy, of_y).to("npu"))
        gradients = [
            w.main_grad - 2**-10 if w.grad_added_to_main_grad else w.grad
            for w in layer.parameters()
        ]
        found.append([y.detach(), x.grad, torch.stack(gradients)])
    return found


def run_all(recipes):
    gpt.start_megatron(tp=2)
    return {(case, recipe): run_layer(case, recipe) for case in CASES for recipe in recipes}


def expected(case, recipe):
    """Each rank's y, dx and dw of each step. Only `tensorwise` has a scale for each shard."""
    (kind, counts), (of_x, of_y, of_weight) = CASES[case], splits(case)
    shards = 2 if recipe == "tensorwise" and kind != "experts" else 1
    linears = [fp8.Linear(recipe, **RULE) for _ in range(len(counts) * shards)]
    for step in range(len(SIZES) if recipe == "delayed" else 2):
        x, dy, weights = numbers(case, step)
        parts = x.split(counts), dy.split(counts), weights
        if shards == 2:
            xs, dys = ([x] * 2, dy.chunk(2, 1)) if kind == "column" else (x.chunk(2, 1), [dy] * 2)
            parts = xs, dys, weights[0].chunk(2, of_weight)
        results = []
        for linear, rows, gradient, weight in zip(linears, *parts, strict=True):
            linear.start_step(weight)
            y, saved = linear.forward(rows)
            results.append([y, *linear.backward(gradient, saved)])
            linear.update()
        ys, dxs, dws = zip(*results, strict=True)
        if shards == 1:
            y, dx, dw = torch.cat(ys), torch.cat(dxs), torch.stack(dws)
        else:
            y, dx = (
                (torch.cat(ys, 1), sum(dxs)) if kind == "column" else (sum(ys), torch.cat(dxs, 1))
            )
            dw = torch.cat(dws, of_weight)[None]
        dims = of_y, of_x, None if of_weight is None else of_weight + 1
        pairs = list(zip((y, dx, dw), dims, strict=True))
        yield [[t if d is None else t.chunk(2, d)[rank] for t, d in pairs] for rank in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipes", [fp8.RECIPES[:1], pytest.param(fp8.RECIPES[1:], marks=pytest.mark.long)]
)
def test_every_kind_of_layer_has_the_references_three_products(recipes):
    compared_with("torchao's quantisers")
    found, wrong = on_npu(run_all, recipes, world=2), {}
    for case, recipe in found[0]:
        for step, ranks in enumerate(expected(case, recipe)):
            for rank, wanted in enumerate(ranks):
                ours = found[rank][case, recipe][step]
                for name, a, b in zip(("y", "dx", "dw"), ours, wanted, strict=True):
                    # Only the result's own rounding is left. FP8's is 3e-2.
                    limit = 1e-5 if a.dtype == torch.float32 else 4e-3
                    if a.shape != b.shape or not (a - b).norm() <= limit * b.norm():
                        wrong[case, recipe, name] = step, ((a - b).norm() / b.norm()).item()
    assert not wrong


def scales_after_two_steps():
    """Of a reference model, a layer that first runs without gradients, a reference model with saved
    scales, and frozen layers."""
    from megatron.core.extensions.transformer_engine import te_checkpoint
    from megatron.core.fp8_utils import get_fp8_context

    from npu_adapter.mcore.fp8 import saved_state
    from npu_adapter.patches.kernels.fp8.logic import keeping_weights

    gpt.start_megatron()
    reference, policy, loaded, *frozen = layers = [build("row", "delayed", tp=1) for _ in range(5)]
    columns = {"fwd": 3, "bwd": 2}
    saved = {f"scale_{way}": torch.full([n], 2.0) for way, n in columns.items()}
    saved |= {f"amax_history_{way}": torch.zeros(3, n) for way, n in columns.items()}
    saved_state._columns(loaded).load(saved)
    policy.weight.main_grad = torch.zeros_like(policy.weight, dtype=torch.float32)
    for layer in (reference, *frozen):
        layer.requires_grad_(False)

    def schedule(value):
        x = torch.full((64, 1, WIDTH), value, dtype=BF16, device="npu", requires_grad=True)
        for layer in (reference, policy, loaded):
            layer.weight.data.fill_(value)
            with torch.no_grad(), get_fp8_context(layer.config):
                layer(x * 2)
        with get_fp8_context(policy.config):
            y = policy(x)[0]
        y.sum().backward()
        with get_fp8_context(policy.config):
            for layer in frozen:
                x = te_checkpoint(lambda x, f=layer: f(x * 1)[0], False, None, None, x)
        x.sum().backward()

    found = []
    for value in (1.0, 4.0):
        keeping_weights(schedule, value)
        found.append([saved_state._columns(layer).state() for layer in layers])
    return found


def test_delayed_scales_follow_layers_that_run_without_gradients():
    ((first, (reference, policy, loaded, *_)),) = on_npu(scales_after_two_steps)
    assert reference["scale_fwd"][:2].tolist() == [224 / 8, 224 / 4]
    assert policy["scale_fwd"][:2].tolist() == [224 / 4, 224 / 4]
    assert all(frozen["scale_bwd"][0] > 1 for frozen in first[3:])
    # Until the policy has trained, it could be a resumed model that is evaluated first.
    assert first[2]["scale_fwd"][0] == 2 and loaded["scale_fwd"][0] == 224 / 8


class Trap:
    """A recipe whose unpickling would make a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def with_states_of_a_gpu(folder):
    from npu_adapter.mcore.fp8 import saved_state

    def tensor_of(data):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    gpt.start_megatron()
    state = {"scale_fwd": torch.arange(1.0, 7), "amax_history_fwd": torch.rand(3, 6)}
    state |= {"scale_bwd": torch.arange(1.0, 5), "amax_history_bwd": torch.rand(3, 4)}
    pickled = pickle.dumps({"recipe": Trap(str(folder / "ran")), **state})
    torch.save(state, old := io.BytesIO())
    found = {}
    entries = {"2.x": tensor_of(pickled), "1.x": old, "damaged": tensor_of(pickled[:-40])}
    for name, entry in entries.items():
        layer = build("idle experts", "delayed", tp=1)
        layer.load_state_dict({**layer.state_dict(), "_extra_state": entry})
        saved_state._columns(layer).take()
        decoded = saved_state._decoded(layer.get_extra_state())
        found[name] = {key: decoded[key] for key in state}
    trained = build("experts without fusion", "delayed", tp=1)
    run_layer("experts without fusion", "delayed", trained)
    return state, found, saved_state._decoded(trained.get_extra_state())["scale_fwd"]


def test_a_gpus_scales_load_without_running_its_pickle_and_ours_are_in_its_order(tmp_path):
    results = on_npu(with_states_of_a_gpu, tmp_path)
    ((state, found, scales),) = results
    assert not (tmp_path / "ran").exists()
    for name in ("2.x", "1.x"):
        assert all(torch.equal(found[name][key], value) for key, value in state.items())
    assert found["damaged"]["scale_fwd"].eq(1).all() and "cannot be read" in results.output
    # For each expert in turn: its input, its weight, and the output, which has no scale.
    wanted = []
    for expert, rows in enumerate((slice(33), slice(33, None))):
        recent = [numbers("experts without fusion", step) for step in (2, 3, 4)]
        wanted += [224 / max(x[rows].abs().max().item() for x, *_ in recent)]
        wanted += [224 / max(w[expert].abs().max().item() for *_, w in recent), 1]
    assert scales.tolist() == pytest.approx(wanted)
