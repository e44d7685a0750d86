"""The adapter's exceptions. Every message names the cause and the cure."""


class AdapterError(RuntimeError):
    """Base class. Not an ImportError, which Megatron would take for a missing option."""


class SettingsError(AdapterError):
    """An ``NPU_ADAPTER*`` variable or a patch name cannot be honoured."""


class DriftError(AdapterError):
    """A patch does not fit the Megatron that was imported."""


class ConflictError(AdapterError):
    """Two patches, or two adapters, claim the same thing."""


class UnsupportedError(AdapterError):
    """The job asks for something that cannot be served on an NPU."""
