"""One exception class for each kind of failure that the library reports."""

import traceback


class Error(Exception):
    """The base of every error that regraft raises. The message is one line."""


class InvalidError(Error, ValueError):
    """A bad argument, shape or model."""


class DTypeError(Error, TypeError, ValueError):
    """An array or tensor of the wrong element type, or an object of the wrong class."""


class NotFoundError(Error, KeyError):
    """A name that the graph or the file does not have."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class FileError(Error, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A path that leads nowhere."""


class UnsupportedError(Error, NotImplementedError):
    """A valid op, attribute value or dtype that regraft does not implement."""


class OutOfMemoryError(Error, MemoryError):
    """More memory than is allowed or available."""


def summarize(error: BaseException) -> str:
    """One line on an exception from a user's op, with the place that raised it."""
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
    return " ".join(f"{type(error).__name__}: {error}{''.join(places[-1:])}".split())


# Tracebacks and pickles use the public name.
for _class in (Error, *Error.__subclasses__(), MissingFileError):
    _class.__module__ = "regraft"
