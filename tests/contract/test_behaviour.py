"""The wheel and the emulator give the same answers."""

import pytest

from tests.contract import probes


@pytest.mark.parametrize("name", probes.PROBES)
def test_same_answers(name, wheel, emulator):
    source = probes.PROBES[name]
    answers = zip(wheel.ask(probes.run, source), emulator.ask(probes.run, source), strict=True)
    differences = [
        f"{line}\n    wheel:    {real}\n    emulator: {emulated}"
        for (line, real), (_, emulated) in answers
        if real != emulated
    ]
    assert not differences, "\n".join(differences)
