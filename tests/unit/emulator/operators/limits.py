"""What the tests of each emulated operator share."""

import torch

from tests.support.errors import error_of


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="npu")


def assert_each_raises(calls):
    """`calls` maps a part of an error's text to a call that must raise it."""
    for cause, call in calls.items():
        error = error_of(call)
        assert error and cause in error, (cause, error)
