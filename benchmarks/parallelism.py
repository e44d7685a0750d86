"""Collectives, bytes sent and activation bytes of one layer on one rank, beside their formulas.

The counts come from the emulator. They carry over to a card, except for the allocator's rounding.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks._schemes import Cost, Scheme, Sizes, measure
from tests.support.context_parallel import ContextJob, ContextTrainer
from tests.support.gpt import Job
from tests.support.ranks import has_npu, on_npu

# The bytes that a layer keeps for each token, around its norms and inside attention and the MLP.
# The kernel's softmax statistics take 64 bytes for each head, of which the ring keeps 4.
OUTER, INNER = "(4*H*e + 8)", "((2*H + 2*K + 3*F)*e + 64*n)"


def tensor_parallel(t: int) -> Scheme:
    return Scheme(
        "1D",
        t,
        Job(tp=t),
        {"t": t},
        collectives="4",
        bytes_sent="8*s*b*H*e * (t-1)/t",
        activation_bytes=f"s*b * ({OUTER} + {INNER}/t)",
    )


def sequence_parallel(t: int) -> Scheme:
    return Scheme(
        "1D with sequence parallelism",
        t,
        Job(tp=t, config={"sequence_parallel": True}),
        {"t": t},
        collectives="10",
        bytes_sent="10*s*b*H*e * (t-1)/t",
        activation_bytes=f"s*b * ({OUTER} + {INNER}) / t",
    )


def ulysses(c: int) -> Scheme:
    return Scheme(
        "Ulysses",
        c,
        ContextJob().split(c, "a2a"),
        {"c": c},
        collectives="4",
        bytes_sent="4*s*b*(H + K)*e * (c-1)/c**2",
        activation_bytes=f"s*b * ({OUTER} + {INNER} + H*e) / c",
        trainer=ContextTrainer,
    )


def ring(c: int) -> Scheme:
    return Scheme(
        "Ring",
        c,
        ContextJob().split(c, "p2p"),
        {"c": c},
        collectives="3*(c-1)",
        bytes_sent="4*s*b*K*(e + 2) * (c-1)/c",
        activation_bytes=f"s*b * ({OUTER} + {INNER} - 60*n) / c",
        trainer=ContextTrainer,
    )


def all_schemes() -> list[Scheme]:
    """These, and the ``SCHEMES`` of each ``_tp_*.py`` beside this file."""
    kinds = tensor_parallel, sequence_parallel, ulysses, ring
    schemes = [kind(ranks) for ranks in (2, 4) for kind in kinds]
    for path in sorted(Path(__file__).parent.glob("_tp_*.py")):
        schemes += importlib.import_module(f"benchmarks.{path.stem}").SCHEMES
    return sorted(schemes, key=_world)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallelism", description=__doc__)
    parser.add_argument("name", nargs="?", default="", help="only schemes whose name has this text")
    name = parser.parse_args().name
    if has_npu():
        print("Not run: only the emulator counts collectives. Use a host without an NPU.")
        return 0
    if not (schemes := [scheme for scheme in all_schemes() if name in scheme.name]):
        parser.error(f"no scheme has {name!r} in its name")
    sizes = Sizes()
    costs = [cost for _, group in itertools.groupby(schemes, _world) for cost in _run(group, sizes)]
    print("One Llama layer, forward and backward, on the emulator. Measured (by the formula).")
    print(", ".join(f"{letter} = {size}" for letter, size in sizes._asdict().items()), end="\n\n")
    _print_head("Scheme", "Degrees")
    for scheme, cost in zip(schemes, costs, strict=True):
        pairs = zip(cost, scheme.predict(sizes), strict=True)
        degrees = ", ".join(f"{letter} = {n}" for letter, n in scheme.degrees.items())
        _print_row(scheme.name, degrees, *(f"{a:,.0f} ({b:,.0f})" for a, b in pairs))
    print()
    _print_head("Scheme")
    formulas = [(s.name, *(f"`{getattr(s, field)}`" for field in Cost._fields)) for s in schemes]
    for row in dict.fromkeys(formulas):
        _print_row(*row)
    return 0


def _world(scheme: Scheme) -> int:
    return scheme.world


def _run(group: Iterable[Scheme], sizes: Sizes) -> list[Cost]:
    """Measure schemes of one world size. Each figure is that of the rank where it is highest."""
    schemes = list(group)
    with contextlib.redirect_stdout(io.StringIO()):  # The ranks' warnings.
        by_rank = on_npu(measure, schemes, sizes, world=schemes[0].world)
    return [Cost(*map(max, zip(*costs, strict=True))) for costs in zip(*by_rank, strict=True)]


def _print_head(*first: str) -> None:
    _print_row(*first, "Collectives", "Bytes sent", "Activation bytes")
    _print_row(*["---"] * (len(first) + 3))


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
