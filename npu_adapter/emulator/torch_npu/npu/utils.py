from npu_adapter.emulator.chips import A5, current_chip

__all__ = ["get_cann_version"]


def get_cann_version(module: str = "CANN") -> str:
    """The release whose source the emulator follows. An A5's FP8 operators are newer."""
    return "9.2.0" if current_chip() is A5 else "9.0.0"
