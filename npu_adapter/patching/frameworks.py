"""The frameworks that patches integrate, and whether the installed one is known to fit."""

from __future__ import annotations

import importlib.util
from dataclasses import KW_ONLY, dataclass

from npu_adapter.errors import DriftError
from npu_adapter.log import warn_once
from npu_adapter.patching.releases import installed_version, parse_release, release_of
from npu_adapter.settings import DISABLE
from npu_adapter.translation.packages import has_module


@dataclass(frozen=True)
class Framework:
    """What a patch integrates. The patch does nothing until `module` is imported.

    Attributes:
        module: The part of the framework that uses Megatron, such as ``"swift.megatron"``.
        distribution: Its name for pip.
        oldest: The first release that the patch is known to fit, as ``"major.minor"``.
        newest: The last one.
    """

    module: str
    distribution: str
    _: KW_ONLY
    oldest: str
    newest: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def releases(self) -> str:
        span = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        return f"{self.distribution} {span}"

    def installed_version(self) -> str | None:
        return installed_version(self.distribution)

    def check_version(self, patch: str) -> None:
        version = self.installed_version()
        release = release_of(version)
        known = f"the patch {patch} supports {self.releases}"
        if not release:
            warn_once(
                f"cannot tell the version of {self.distribution}, since pip has not installed it; "
                f"{known}. It will run if the patch still fits."
            )
        elif release < parse_release(self.oldest):
            raise DriftError(
                f"{self.distribution} {version} is too old: {known}. Install such a release, or "
                f"run without the patch: {DISABLE}={patch}."
            )
        elif release > parse_release(self.newest):
            warn_once(
                f"{self.distribution} {version} is newer than npu_adapter knows: {known}. "
                "It will run if the patch still fits."
            )

    def ships(self, module: str) -> bool:
        """Tell whether the framework's package holds a module, without importing that."""
        spec = importlib.util.find_spec(self.package)
        return has_module(spec.submodule_search_locations if spec else None, module)
