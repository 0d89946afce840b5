"""Every exception and warning that npucc raises on purpose.

Errors that eager torch also has derive from the built-in type that eager raises, so code that
catches one catches the other.
"""


class NpuccError(Exception):
    """The base of all npucc's errors."""


class CompileError(NpuccError, RuntimeError):
    """A model could not be compiled."""


class UnsupportedError(CompileError, NotImplementedError):
    """A model uses an op, dtype or feature that the target has no lowering for."""


class OptionError(NpuccError, ValueError):
    """An option, such as the name of a target, has no meaning."""


class InputError(NpuccError, ValueError, TypeError):
    """The arguments of a call do not fit the program. No kernel has run."""


class MissingMethodError(OptionError, KeyError):
    """A program has no method of that name, or has several and none was named."""

    __str__ = OptionError.__str__  # KeyError's would quote the message


class KernelError(NpuccError, RuntimeError, IndexError):
    """A running kernel refused its data, such as an index that is out of range."""


class ArtifactError(NpuccError):
    """A file cannot be loaded as an artifact. None of its code has run."""


class CorruptArtifactError(ArtifactError):
    """The file is truncated, damaged or no artifact at all."""


class ArtifactVersionError(ArtifactError):
    """The file has a format that this release does not read."""


class IncompatibleHostError(ArtifactError):
    """The code was built for an architecture or CPU features that this machine lacks."""


class FileError(ArtifactError, OSError):
    """The system refused to read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """The file, or the folder that it is to be written in, does not exist."""


class FilePermissionError(FileError, PermissionError):
    """This user may not read or write the file."""


class SimulatorError(NpuccError, RuntimeError):
    """A simulated kernel did something that is undefined on the chip."""


class DeviceError(NpuccError, RuntimeError):
    """A card or its toolkit is missing, or the vendor's runtime reported a failure."""


class FallbackWarning(UserWarning):
    """Some ops have no lowering and run in eager."""
