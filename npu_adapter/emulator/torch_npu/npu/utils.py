__all__ = ["get_cann_version"]


def get_cann_version(module: str = "CANN") -> str:
    """The release whose source the emulator follows."""
    return "9.0.0"
