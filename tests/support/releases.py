"""Versions, read without the adapter, since the ranks of the stock reference import this too."""

import re

from packaging.version import Version

from tests.support import ranks


def release_of(version):
    """(0, 16) for "0.16" or "0.16.1"."""
    return Version(version).release[:2]


def installed_version(training=False):
    """That of the Megatron which ranks will import, found without importing it."""
    info = ranks.megatron_folder(training) / "core/package_info.py"
    return ".".join(re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", info.read_text(), re.MULTILINE))


def layer_specs():
    """The adapter supplies the TransformerEngine spec from Megatron 0.13."""
    return ("local", "te") if release_of(installed_version()) >= (0, 13) else ("local",)


def syncs_of_a_step():
    """For the gradient norm. Megatron 0.12 counts zeros too, whether or not it logs them."""
    return 1 if release_of(installed_version()) >= (0, 13) else 2
