"""What keeps a layer cheap for the host. benchmarks/host.py has the limits."""

import inspect

import pytest

from benchmarks import host
from npu_adapter.patching import around, bind
from tests.support.ranks import has_npu, on_npu


def every_kind(a, /, b, c=3, *rest, d, e=5, **options):
    return a, b, c, rest, d, e, options


def plain(a, b=2, c=3):
    return a, b, c


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (every_kind, (1, 2), {"d": 4}),
        (every_kind, (1, 2, 6, 7, 8), {"z": 9, "d": 4, "e": 0}),
        (every_kind, (1,), {"d": 4, "b": 2, "options": 7}),
        (plain, (1,), {"c": 4}),
        (plain, (), {"c": 4, "a": 0}),
    ],
)
def test_a_call_is_bound_as_inspect_binds_it(function, args, kwargs):
    wanted = inspect.signature(function).bind(*args, **kwargs)
    wanted.apply_defaults()
    for _ in range(2):
        call = bind(function, args, kwargs)
        assert list(call.arguments.items()) == list(wanted.arguments.items())
        assert (call.args, call.kwargs) == (wanted.args, wanted.kwargs)
        call.arguments["c"] = "changed"
        assert function(*call.args, **call.kwargs)[2] == "changed"
        call.arguments.get("options", {})["left"] = "behind"


def test_a_call_that_does_not_fit_is_refused_every_time():
    for args, kwargs in [((), {}), ((1,), {"a": 1}), ((1,), {"z": 1}), ((1, 2, 3, 4), {})] * 2:
        with pytest.raises(TypeError):
            bind(plain, args, kwargs)


def doubled(original, self):
    return 2 * original(self)


def test_a_wrappers_condition_is_read_at_each_call():
    class Layer:
        is_on = False
        forward = around(f"{__name__}:doubled", only_if="is_on")(lambda self: 1)

    layer = Layer()
    assert layer.forward() == 1
    layer.is_on = True
    assert layer.forward() == 2


@pytest.mark.slow
@pytest.mark.skipif(has_npu(), reason="only the emulator counts launches")
def test_the_counts_are_within_their_limits():
    (rows,) = on_npu(host.measure)
    assert [row for row in rows if row[1] > row[2]] == []
