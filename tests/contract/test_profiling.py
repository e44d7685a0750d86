"""The profiler and the allocator's trace on the real wheel. CANN records nothing here."""

import pickle
from types import SimpleNamespace

import pytest


def profile(folder, first, level):
    """What torch_npu's profiler asks of its backend at each step, and what it complains of."""
    import contextlib
    import io

    import torch_npu
    from torch_npu.profiler import profiler_interface

    from npu_adapter.patches.device.profiler import logic as profiling

    calls, now = [], [None]
    backend = profiler_interface._ProfInterface

    def note(name):
        def method(self, *args, **kwargs):
            # The wheel's own binding takes the options.
            self.experimental_config()
            calls.append((name, now[0]))

        setattr(backend, name, method)

    for name in ("start_trace", "stop_trace", "finalize_trace", "analyse", "init_trace"):
        note(name)
    if hasattr(backend, "warmup_trace"):
        note("warmup_trace")
    profiling._show_ranges = lambda enabled: None
    torch_npu.npu.set_device(0)
    settings = SimpleNamespace(profile_step_start=3, profile_step_end=5, record_shapes=True)
    window = profiling.Window(
        settings, SimpleNamespace(profile_save_path=folder, profile_level=level), rank=0
    )
    with contextlib.redirect_stdout(io.StringIO()) as said:
        for now[0] in range(first, 7):
            window.before_step(now[0])
            window.after_step()
    return calls, said.getvalue()


@pytest.mark.parametrize(
    ("first", "level"), [(0, "level1"), (2, "level0"), (3, "level2"), (4, "level1")]
)
def test_the_wheels_profiler_records_the_chosen_steps(wheel, tmp_path, first, level):
    calls, said = wheel.ask(profile, str(tmp_path), first, level)
    assert [call for call in calls if call[0] not in ("init_trace", "warmup_trace")] == [
        ("start_trace", max(first, 3)),
        ("stop_trace", 4),
        ("finalize_trace", 4),
        ("analyse", 4),
    ]
    # It turns every error into a line of output.
    assert [line for line in said.splitlines() if "using warmup" not in line] == []


def allocate_too_much(path):
    import torch
    import torch_npu

    from npu_adapter.patches.device.profiler.logic import record_memory_history

    torch_npu.npu.set_device(0)
    record_memory_history(path, rank=3)
    kept = torch.empty(12345, dtype=torch.uint8, device="npu")
    snapshot = torch_npu.npu.memory._snapshot()
    torch_npu.npu.set_per_process_memory_fraction(0.001)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(2**30, dtype=torch.uint8, device=kept.device)
    return snapshot


def test_the_wheels_allocator_keeps_a_history_and_saves_it_when_memory_runs_out(wheel, tmp_path):
    snapshot = wheel.ask(allocate_too_much, str(tmp_path / "memory.pickle"))
    (entry,) = [e for e in snapshot["device_traces"][0] if e["action"] == "alloc"]
    assert entry["size"] >= 12345
    assert "allocate_too_much" in [frame["name"] for frame in entry["frames"]]
    saved = pickle.loads((tmp_path / "memory_oom_rank_3.pickle").read_bytes())
    assert "oom" in [e["action"] for e in saved["device_traces"][0]]
