"""What keeps a layer cheap for the host. benchmarks/step.py has the limits."""

import inspect
import sys

import pytest

from npu_adapter.patching import around, bind, passed
from tests.support import generation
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


def test_what_is_passed_has_no_defaults_and_may_be_incomplete():
    assert passed(every_kind, (1, 2, 6, 7), {"z": 9}) == {"a": 1, "b": 2, "c": 6, "z": 9}
    assert passed(plain, (), {"c": 4}) == {"c": 4}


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


def calls_of(name):
    from benchmarks import _host_work, _jobs

    return _host_work.of_a_layer(_jobs.HOST_JOBS[name])


@pytest.mark.slow
@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
@pytest.mark.parametrize(("name", "most"), [("host-dense", 230), ("host-64-experts", 400)])
def test_a_layers_calls_are_few_and_do_not_grow_with_its_experts(name, most):
    (found,) = on_npu(calls_of, name)
    assert found["calls"] <= most and found["inspect"] == 0


def callers_of_inspect():
    """In all of a second request, whose steps have the forms of the first one's."""
    case = generation.Case(new_tokens=3)
    engine, callers = generation.start_engine(case), set()
    generation.ask(engine, case)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename == inspect.__file__:
            callers.add(frame.f_back.f_globals["__name__"])

    sys.setprofile(note)
    inspect.isclass(note)
    generation.ask(engine, case)
    sys.setprofile(None)
    return callers


@pytest.mark.megatron(since="0.13")
def test_generation_does_not_call_inspect():
    (callers,) = on_npu(callers_of_inspect)
    assert __name__ in callers
    assert not {name for name in callers if name.startswith("npu_adapter.")}


def launches_of_the_last_step():
    from npu_adapter import emulator

    case = generation.Case(generation.gpt(num_layers=3), new_tokens=3)
    engine, steps = generation.start_engine(case), []
    layers = engine.controller.inference_wrapped_model.model.decoder.layers
    layers[0].register_forward_pre_hook(lambda *_: emulator.reset_usage())
    layers[-1].register_forward_hook(lambda *_: steps.append(emulator.usage().launches))
    generation.ask(engine, case)
    return steps[-1]


@pytest.mark.megatron(since="0.13")
@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
def test_the_layers_of_a_decode_step_share_the_angles_of_its_queries_and_keys():
    (launches,) = on_npu(launches_of_the_last_step)
    assert (launches["npu_rotary_mul"], launches["cos"]) == (6, 2)
