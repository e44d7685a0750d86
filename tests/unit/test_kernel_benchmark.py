import pytest

from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu


def measure_a_small_layer():
    from benchmarks._llama import Layers, Size, start

    start()
    layer = Layers(Size(hidden=64, heads=4, key_heads=2, feed_forward=256, batch=4))
    usage, saved = layer.usage(16), [layer.saved_bytes(length) for length in (16, 32, 48)]
    return usage.launches.total(), usage.syncs.total(), saved, layer.speed(16, rounds=1)


@needs_emulator
def test_a_layer_keeps_its_counts_and_the_timed_part_runs():
    launches, syncs, saved, (speed, peak) = on_npu(measure_a_small_layer)[0]
    assert 12 < launches <= 55  # Twelve are matmuls.
    assert syncs == 0
    assert saved[2] - saved[1] == saved[1] - saved[0] > 0
    assert speed > 0 and peak > saved[0]


def count_small_steps():
    from benchmarks import _host_work
    from benchmarks._jobs import HOST_JOBS

    return [_host_work.of_a_layer(HOST_JOBS[name]) for name in ("host-dense", "host-16-experts")]


@needs_emulator
@pytest.mark.megatron(since="0.16", until="0.16")
def test_a_whole_step_keeps_its_launches_and_waits():
    dense, moe = on_npu(count_small_steps, deterministic=False)[0]
    for layer, launches, waits in (dense, 43, 0), (moe, 110, 1):
        assert 12 < layer["launches"] <= launches
        assert layer["waits"] == waits
