import pytest


def assert_same_run(run, expected, tolerance=1e-4, *, relative=False):
    """Two trainings agree in the loss and the gradient norm of every step."""
    bound = {"rel" if relative else "abs": tolerance}
    for figure in ("losses", "grad_norms"):
        found, wanted = run[figure], expected[figure]
        assert wanted and found == pytest.approx(wanted, **bound), f"{figure}: {found} != {wanted}"
