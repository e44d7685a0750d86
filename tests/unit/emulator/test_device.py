"""The device itself. tests/contract compares what the real wheel can show without a card."""

import copy
import importlib.util
import multiprocessing
import os
import sys
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

from tests.support.errors import error_of
from tests.support.ranks import on_bare_torch

emulated = pytest.mark.emulated


def start_twice():
    from npu_adapter import emulator

    threads = len(os.listdir("/proc/self/task"))
    idle = not emulator.is_running() and not hasattr(torch, "npu")
    emulator.start()
    emulator.start()
    assert idle and emulator.is_running()
    assert importlib.util.find_spec("torch_npu").name == "torch_npu"
    assert len(os.listdir("/proc/self/task")) == threads
    assert not torch.npu.is_initialized()


def start_beside(folder):
    from npu_adapter import emulator

    del os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"]
    sys.path.insert(0, folder)
    sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    too_late = error_of(emulator.start)
    del sys.modules["torch_npu"]
    emulator.start()
    return too_late, os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"], torch.ones(1).npu().is_npu


def test_start_is_quiet_and_leaves_the_device_alone():
    output = on_bare_torch(start_twice, env={"NPU_ADAPTER": "0"}).output
    assert [line for line in output.splitlines() if "compiling" not in line] == []


def test_an_installed_torch_npu_is_kept_out(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    env = {"NPU_ADAPTER": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    [(too_late, autoload, works)] = on_bare_torch(start_beside, str(tmp_path), env=env)
    assert "ConflictError" in too_late and "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in too_late
    assert autoload == "0" and works


@emulated
def test_training_gives_the_cpus_numbers():
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 8), nn.LayerNorm(8), nn.Conv1d(3, 3, 1), nn.SiLU(), nn.Linear(8, 9)]
    on_host, tokens = nn.Sequential(*layers), torch.randint(9, (2, 3))
    on_device = copy.deepcopy(on_host).npu()
    for model, batch in ((on_host, tokens), (on_device, tokens.npu())):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
            optimizer.step()
    for expected, found in zip(on_host.parameters(), on_device.parameters(), strict=True):
        assert found.is_npu and torch.equal(found.cpu(), expected)


@emulated
def test_views_outputs_and_storages():
    x = torch.arange(6.0, device="npu")
    x.view(2, 3).t()[1].add_(10)
    assert x.tolist() == [0, 11, 2, 3, 14, 5]
    out = torch.empty(0, device="npu")
    assert torch.cat([x, x], out=out) is out and out.tolist() == x.tolist() * 2
    assert "memory location" in error_of(x[1:].add_, x[:-1])
    assert torch.polar(x[:1] + 1, x[2:3]).conj().cpu().imag < 0
    x.untyped_storage().resize_(0)
    assert "freed" in error_of(x.sum)
    x.untyped_storage().resize_(24)
    assert x.isnan().all() and torch.empty(3, dtype=torch.long, device="npu").tolist() == [-1] * 3


@emulated
def test_devices_do_not_mix():
    x = torch.ones(2, 2, device="npu")
    for other in (torch.ones(2, 2), torch.ones(2, 2, device="npu:1")):
        for op in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
            assert "same device" in error_of(op, x, other)
    assert "same device" in error_of(torch.tensor(1.0).add_, x.sum())
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [[2, 2]]
    torch._foreach_copy_([host := torch.zeros(2, 2)], [x])
    assert host.sum() == 4
    assert "Invalid device" in error_of(torch.ones, 1, device="npu:8")


@emulated
def test_visible_devices_and_fork():
    def in_child(function):
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
        child.join(30)
        return child.exitcode

    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2,5"
    assert in_child(lambda: torch.ones(1, device="npu:1")) == 0
    x = torch.ones(1, device="npu:1")
    assert torch.npu.device_count() == 2 and "Invalid device" in error_of(x.to, "npu:2")
    assert in_child(lambda: sys.exit("forked subprocess" not in error_of(x.add, 1))) == 0
    assert "another process" in error_of(ForkingPickler.dumps, x)
    assert ForkingPickler.loads(ForkingPickler.dumps(x.cpu())) == 1


@emulated
def test_random_operators_use_only_the_devices_generator():
    x = torch.ones(64, device="npu")
    draws = [
        lambda: torch.rand(64, device="npu"),
        lambda: torch.randn_like(x),
        lambda: torch.randperm(64, device="npu"),
        lambda: torch.multinomial(x, 32),
        lambda: nn.functional.dropout(x, 0.5),
        lambda: x.clone().bernoulli_(0.5),
    ]
    host_state = torch.get_rng_state()
    for draw in draws:
        state = torch.npu.get_rng_state()
        first, second = draw(), draw()
        torch.npu.set_rng_state(state)
        assert torch.equal(draw(), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert set(nn.functional.dropout(x, 0.75).tolist()) == {0, 4}
    assert "device type for generator" in error_of(x.uniform_, generator=torch.Generator())


@emulated
def test_a_non_blocking_copy_needs_a_wait():
    x, side = torch.arange(4.0, device="npu"), torch.npu.Stream()

    def copied():
        with torch.npu.stream(side):
            host = x.to("cpu", non_blocking=True)
        assert host.tolist() != [0, 1, 2, 3]
        return host

    def through_the_current_stream():
        torch.npu.current_stream().wait_stream(side)
        x.sum().item()

    waits = [torch.npu.synchronize, side.synchronize, lambda: side.record_event().synchronize()]
    for wait in (*waits, through_the_current_stream):
        host = copied()
        wait()
        assert host.tolist() == [0, 1, 2, 3]

    too_early, host = side.record_event(), copied()
    too_early.synchronize()
    torch.npu.current_stream().synchronize()
    assert host.tolist() != [0, 1, 2, 3]
    with torch.npu.stream(side):
        assert torch.equal(host.to("npu", non_blocking=True), x)
    assert torch.empty(4).copy_(x, non_blocking=True).tolist() == [0, 1, 2, 3]


@emulated
def test_autocast():
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    with torch.autocast("npu", torch.bfloat16):
        low = x @ x
        results = [low, low + low, low.exp(), low.softmax(-1), torch.addcmul(low, low, x)]
        assert low.sum(dtype=torch.float16).dtype == torch.float16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert [r.dtype for r in results] == [torch.bfloat16] * 2 + [torch.float32] * 3
    low.sum().backward()
    assert x.grad.dtype == torch.float32 and x.grad.tolist() == [[4, 4], [4, 4]]


@emulated
def test_fused_adamw_ignores_the_grad_scaler():
    def after_an_overflow(**options):
        weight = torch.ones(2, device="npu", requires_grad=True)
        optimizer, scaler = torch.optim.AdamW([weight], **options), torch.npu.amp.GradScaler()
        scaler.scale(weight.sum() * torch.inf).backward()
        scaler.step(optimizer)
        return weight

    assert after_an_overflow().tolist() == [1, 1]
    assert after_an_overflow(fused=True).isnan().all()


@emulated
def test_rms_norm():
    import torch_npu

    x, gamma, dy = torch.randn(3, 5, 8), torch.randn(8), torch.randn(3, 5, 8)
    exact = [t.double().requires_grad_() for t in (x, gamma)]
    found = [t.npu().requires_grad_() for t in (x, gamma)]
    (expected := nn.functional.rms_norm(exact[0], [8], exact[1], 1e-6)).backward(dy.double())
    y, rstd = torch_npu.npu_rms_norm(*found)
    y.backward(dy.npu())
    for a, b in zip(
        [y, *(t.grad for t in found)], [expected, *(t.grad for t in exact)], strict=True
    ):
        torch.testing.assert_close(a.cpu(), b.float())
    assert rstd.shape == (3, 5, 1) and not rstd.requires_grad
    assert "2 to 8" in error_of(torch_npu.npu_rms_norm, gamma.npu(), gamma.npu())
    assert "gamma in float32" in error_of(torch_npu.npu_rms_norm, x.npu(), gamma.half().npu())
    assert "same device" in error_of(torch_npu.npu_rms_norm, x.npu(), gamma)
    assert "NotImplementedError" in error_of(torch_npu.npu_rms_norm, x, gamma)


@emulated
def test_usage():
    import torch_npu

    from npu_adapter import emulator

    x = torch.ones(4, 1000, device="npu")
    held = torch.npu.memory_allocated()
    emulator.reset_usage()
    torch_npu.npu_rms_norm(x.view(4, -1), x[0])
    assert emulator.usage().launches == {"npu_rms_norm": 1}
    torch.npu.reset_peak_memory_stats()
    torch.npu.set_device(1)
    assert emulator.usage().peak_memory == 2 * held + 512 == 2 * 16384 + 512
    assert torch.npu.max_memory_allocated(0) == held

    emulator.reset_usage()
    x.sum().item(), x.cpu(), x.nonzero(), x.to("cpu", non_blocking=True), x[x[:, 0].long()]
    assert emulator.usage().syncs == {"item": 1, "copy_to_host": 1, "nonzero": 1}

    emulator.reset_usage()
    ids = torch.arange(300, device="npu")
    ids[ids < 100] = 0
    ids[ids < 101] = 1
    ids.argsort(), ids.float().argsort(), ids.cumsum(0), ids.cumsum(0, dtype=torch.int32)
    assert emulator.usage().syncs == {"_index_put_impl_": 2}
    assert emulator.usage().ai_cpu == {"_index_put_impl_": 1, "sort": 1, "cumsum": 1}


@emulated
def test_a_new_result_is_contiguous():
    x = torch.arange(6.0, device="npu").view(2, 3).t()
    assert (x * 2).is_contiguous() and (x * 2).tolist() == [[0, 6], [2, 8], [4, 10]]
    assert not x.mul_(2).is_contiguous()


@emulated
def test_sums_across_cores_repeat_only_when_asked():
    x, ids = torch.randn(256, 64, device="npu"), torch.zeros(256, dtype=torch.int64, device="npu")
    sums = [
        lambda: torch.ops.npu.npu_rms_norm_backward(x, x, x[0], x[:, :1])[1],
        lambda: torch.ops.aten.embedding_dense_backward(x, ids, 1, -1, False),
        lambda: x.new_zeros(1, 64).index_add_(0, ids, x),
    ]
    torch.set_deterministic_debug_mode("error")
    assert all(torch.equal(total(), total()) for total in sums)
    ordered, states = [total() for total in sums], torch.get_rng_state()
    torch.set_deterministic_debug_mode("default")
    assert not any(torch.equal(total(), total()) for total in sums)
    torch.testing.assert_close([total() for total in sums], ordered, rtol=1e-4, atol=1e-4)
    assert torch.equal(states, torch.get_rng_state())
