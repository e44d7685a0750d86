"""What translated code gets for ``import triton``. Megatron's kernels are NVIDIA's alone."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from npu_adapter.errors import UnsupportedError

_KNOWN: dict[str, Any] = {
    "triton.__version__": "0.0.0",
    # In deterministic mode Megatron reads these as it defines a kernel.
    "triton.Config": lambda kwargs, *args, **options: SimpleNamespace(kwargs=kwargs, **options),
    "triton.cdiv": lambda a, b: -(-a // b),
    "triton.next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
}


def refuse_triton(path: str) -> NoReturn:
    raise ModuleNotFoundError(f"{path} is not used on an NPU", name="triton")


def triton_stand_in(path: str) -> Any:
    return _KNOWN.get(path) or _StandIn(path)


class _StandIn:
    """Lets a module define its kernels, and raises when one is launched."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__dict__.get('__name__')}.{name}"
        if name.startswith("__") and path not in _KNOWN:
            raise AttributeError(name)
        return triton_stand_in(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__name__.endswith(".constexpr") and args:
            return args[0]
        # As a decorator, take the kernel's name for the error.
        return _StandIn(getattr(args[0], "__name__", self.__name__) if args else self.__name__)

    def __getitem__(self, grid: Any) -> Callable[..., NoReturn]:
        def launch(*args: Any, **kwargs: Any) -> NoReturn:
            raise UnsupportedError(
                f"{self.__name__} is a Triton kernel written for NVIDIA cards, and cannot run on "
                "an NPU. Turn off the Megatron option that calls it; the traceback shows which."
            )

        return launch

    def __or__(self, other: Any) -> _StandIn:
        return self

    __ror__ = __or__
    # Otherwise __getitem__ would make it an endless sequence.
    __iter__ = None

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return ()
