"""The errors that xchm raises for bad input. Each names the cause and the fix."""


class XchmError(ValueError):
    """A wrong argument, and the base of the others."""


class CubeError(XchmError):
    """The imagery can't be used as it is, or doesn't suit the model."""


class LabelError(XchmError):
    """The reference can't be used as it is."""


class ModelError(XchmError):
    """No model was given, or its file can't be read."""


class AssetError(OSError, CubeError):
    """A catalogue or one of its files can't be read."""


class StoreError(OSError, XchmError):
    """A store is unfinished, belongs to another job, or can't be reached or written."""
