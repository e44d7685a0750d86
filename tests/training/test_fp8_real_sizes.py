"""One FP8 step of published models at full width, on shapes alone."""

import pytest

from tests.support.fp8 import RECIPES
from tests.support.kernels import needs_emulator
from tests.support.published_models import MODELS
from tests.support.ranks import on_npu
from tests.support.real_sizes import Run, step

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16"), pytest.mark.slow]
# Each model takes the next recipe.
CASES = [(name, RECIPES[place % 4]) for place, name in enumerate(MODELS)]


@pytest.mark.long
@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_a_step_stays_on_the_kernels_and_within_their_limits(name, recipe):
    changes = {"fp8": "hybrid", "fp8_recipe": recipe}
    run = Run(2, 4096, "A5")
    (found,) = on_npu(step, MODELS[name], run, changes, init=False, deterministic=False)
    assert found.launches["npu_quant_matmul"] and not found.ai_cpu
    assert not [each for each in found.fallbacks if each[0].startswith("npu_")]
