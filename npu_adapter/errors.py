"""The adapter's exceptions. Every message names the cause and the fix."""


class AdapterError(RuntimeError):
    """Base class. Not an ImportError, which Megatron would take for a missing option."""


class SettingsError(AdapterError):
    """An ``NPU_ADAPTER*`` variable or a patch name cannot be honoured."""


class DriftError(AdapterError):
    """A patch does not fit the Megatron that was imported."""


class ConflictError(AdapterError):
    """Two patches, or two adapters, claim the same thing."""


class CheckpointError(AdapterError):
    """A checkpoint could not be written, or does not fit what it is loaded into."""


class KernelError(AdapterError):
    """A kernel gave a wrong result that plain torch cannot replace."""


class UnsupportedError(AdapterError):
    """The job asks for something that is not supported on an NPU."""
