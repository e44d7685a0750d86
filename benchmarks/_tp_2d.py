"""The 2D rows of `benchmarks.parallelism`."""

from benchmarks._schemes import Scheme
from tests.support.gpt import Job

# A rank needs a whole KV head, of width H/n, so with fewer heads than ranks they are copied.
KV = "max(K, x*y*H/n)"


def two_dimensional(x: int, y: int) -> Scheme:
    return Scheme(
        "2D",
        x * y,
        Job(tp=x * y, config={"tp_2d": True, "tp_x": x, "tp_y": y}),
        {"x": x, "y": y},
        collectives="10*(x > 1) + 14*(y > 1)",
        bytes_sent=f"s*b * (10*H*e*(x-1) + ((5*H + 4*{KV} + 7*F)*e + 32)*(y-1)) / (x*y)",
        activation_bytes=f"s*b * ((6*H + 2*{KV} + 3*F)*e + 64*n + 8*y) / (x*y)",
    )


SCHEMES = [two_dimensional(x, y) for x, y in [(2, 1), (1, 2), (2, 2), (4, 2)]]
