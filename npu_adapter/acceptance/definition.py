"""What a check is. One that returns has passed, and what it returns goes into the report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

#: A detail in words, or a timing's figures.
Result = str | dict[str, float] | None
Body = TypeVar("Body", bound=Callable[[], Result])


class MismatchError(Exception):
    """The device gave a wrong answer."""


@dataclass(frozen=True)
class Check:
    """
    Attributes:
        name: Its group and its own name, as in ``kernels.rms_norm``.
        claim: What holds if it passes.
        patch: The patch that relies on the claim, and so is the one to turn off.
        fix: What to do where turning off `patch` is not the whole answer.
        relied_on: False where the adapter takes a safe route, so the result is only information.
        ranks: The fewest ranks with which it means something. 0 if it needs no process group.
        follows: A check that must pass first, in another process.
        seconds: A shorter time limit, for a probe that is expected to hang.
        needs_a5: Other chips lack what it checks.
    """

    name: str
    claim: str
    patch: str | None = None
    fix: str = ""
    relied_on: bool = True
    ranks: int = 0
    follows: str | None = None
    seconds: float | None = None
    needs_a5: bool = False


CHECKS: dict[str, tuple[Check, Callable[[], Result]]] = {}


def check(
    claim: str, patch: str | None = None, *, group: str = "", name: str = "", **fields: Any
) -> Callable[[Body], Body]:
    """`group` defaults to the module or package under ``acceptance``, `name` to the function's."""

    def add(body: Body) -> Body:
        place = body.__module__.removeprefix(f"{__package__}.").partition(".")[0]
        full_name = f"{group or place}.{name or body.__name__}"
        if full_name in CHECKS:
            other = CHECKS[full_name][1].__module__
            raise ValueError(f"{other} has a check {full_name}. Rename that of {body.__module__}.")
        CHECKS[full_name] = Check(full_name, claim, patch, **fields), body
        return body

    return add


def probe(claim: str, **fields: Any) -> Callable[[Body], Body]:
    """What no document settles, and the adapter therefore avoids. No answer is a failure."""
    return check(claim, group="probes", relied_on=False, **fields)


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise MismatchError(otherwise)
