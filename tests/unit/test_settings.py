import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_adapter import SettingsError
from npu_adapter.settings import CHIP, DISABLE, ENABLE, read_chip, read_settings

NAMES = ["norm", "rng_state", "hccl", "cuda_calls"]
seeded = settings(derandomize=True, database=None, deadline=None)


def read(**environ):
    return read_settings(environ, NAMES)


@st.composite
def typed(draw, word):
    """One of the ways in which a person might type a word."""
    letters = [draw(st.sampled_from("_- ")) if c == "_" else c for c in word]
    cased = "".join(c.upper() if draw(st.booleans()) else c for c in letters)
    return draw(st.sampled_from(["", " ", "\t"])) + cased + draw(st.sampled_from(["", " ", "\r"]))


@seeded
@given(st.data(), st.lists(st.sampled_from(NAMES)), st.sampled_from(["", ",", " , "]))
def test_names_are_read_however_they_are_typed(data, names, ending):
    text = ",".join(data.draw(typed(name)) for name in names) + ending
    assert read(**{DISABLE: text}).disable == set(names)


@seeded
@given(st.text(), st.sampled_from([ENABLE, DISABLE, "NPU_ADAPTER", "NPU_ADAPTER_LOG"]))
def test_any_text_is_understood_or_refused_by_name(text, variable):
    try:
        result = read(**{variable: text})
    except SettingsError as error:
        assert variable in str(error)
    else:
        assert result.enable | result.disable <= {*NAMES, "all"}


@pytest.mark.parametrize("text", ["norm hccl", "norm;hccl", '"norm,hccl"', "norm\uff0chccl"])
def test_other_separators(text):
    assert read(**{DISABLE: text}).disable == {"norm", "hccl"}


@pytest.mark.parametrize(
    ("text", "value"),
    [("1", True), ("True", True), (" ON ", True), ("yes", True), ("0", False), ("No", False)],
)
def test_flags(text, value):
    assert read(NPU_ADAPTER=text).on is value
    assert read(NPU_ADAPTER_EMULATE=text).emulate is value


def test_defaults_never_emulate():
    assert (read().on, read().emulate, read().log_level) == (True, False, logging.INFO)
    assert read(NPU_ADAPTER_EMULATE="").emulate is False


def test_the_chip_is_one_of_three():
    assert [read_chip({CHIP: text}) for text in ("", " a3", "A5")] == ["A2", "A3", "A5"]
    with pytest.raises(SettingsError, match="Use A2, A3 or A5"):
        read(**{CHIP: "910B"})


def test_a_name_beats_all():
    few = read(**{DISABLE: "all", ENABLE: "norm"})
    assert [name for name in NAMES if not few.why_off(name, default=True)] == ["norm"]
    most = read(**{ENABLE: "all", DISABLE: "norm"})
    assert [name for name in NAMES if most.why_off(name, default=False)] == ["norm"]


def test_the_main_switch_wins_even_over_mistakes():
    assert read(NPU_ADAPTER="off", **{ENABLE: "nrom"}).why_off("norm", True) == "NPU_ADAPTER=0"


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({DISABLE: "rng_stat"}, "Did you mean rng_state"),
        ({DISABLE: "norm", ENABLE: "NORM"}, "both name norm"),
        ({DISABLE: "all", ENABLE: "all"}, "both name all"),
        ({"NPU_ADAPTER": "maybe"}, "Use 1, true"),
        ({"NPU_ADAPTER_LOG": "debg"}, "Did you mean debug"),
    ],
)
def test_mistakes_come_with_the_fix(environ, message):
    with pytest.raises(SettingsError, match=message):
        read(**environ)


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("NPU_ADAPTER_DISABLED", "NPU_ADAPTER_DISABLE"),
        ("NPU_ADAPTER_EMULATOR", "NPU_ADAPTER_EMULATE"),
        ("NPU_ADAPTER_LOG_LEVEL", "NPU_ADAPTER_LOG"),
        ("NPU_ADAPTOR_ENABLE", "NPU_ADAPTER_ENABLE"),
        ("npu_adapter", "NPU_ADAPTER"),
    ],
)
def test_a_misspelt_variable_is_refused_with_the_right_name(variable, meant):
    with pytest.raises(
        SettingsError, match=f"{variable} is not a setting. Did you mean {meant}[?]"
    ):
        read_settings({variable: "1"}, [])


def test_a_variable_like_none_of_ours_is_only_warned_of(monkeypatch):
    warnings = []
    monkeypatch.setattr("npu_adapter.settings.warn_once", warnings.append)
    assert read_settings({"NPU_ADAPTER_SERVICE_HOST": "x"}, []).on
    assert "NPU_ADAPTER_SERVICE_HOST has no effect" in warnings[0]
