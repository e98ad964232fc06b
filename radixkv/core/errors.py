"""The exceptions that radixkv raises, besides ValueError for a bad argument."""


class Error(Exception):
    """The base of radixkv's own exceptions."""


class DiskError(Error):
    """The disk tier or the shared tier cannot be opened, flushed or cleared."""


class ModelError(Error):
    """A model cannot be loaded, or cannot be served exactly."""


class SidecarError(Error):
    """A sidecar cannot be started, or a control call to one failed."""


def describe(error: Exception) -> str:
    """Its text, without the number and file name that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)
