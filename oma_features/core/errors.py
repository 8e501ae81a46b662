"""Errors that input can cause. Each message names the input and the fix."""


class OmaError(Exception):
    """Base of every error that input can cause."""


class InputError(OmaError):
    """A file, array or option cannot be used."""


class ImageError(InputError):
    """An image cannot be read. Jobs on a folder name it and go on without it."""


class WeightsError(OmaError):
    """A model is unknown, or its weights cannot be had or do not fit."""


class ClusterError(OmaError):
    """A cluster cannot be reached, or its machines do not have what this one has."""


class ReconstructionError(OmaError):
    """The photos gave no 3D model."""
