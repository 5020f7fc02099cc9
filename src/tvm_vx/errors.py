"""The errors users see. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable
from typing import Any


class VxError(Exception):
    """Base of every error that is reported without a traceback."""

    exit_code = 2


class InputError(VxError, ValueError):
    """A file, flag or argument cannot be used as given."""


class UnsupportedError(InputError):
    """The model is valid but needs something that is not implemented."""


class UnreadableFileError(InputError):
    """The system would not give a file's content. The message already names the file."""


class AccuracyError(VxError):
    """A result is known to be wrong."""

    exit_code = 1

    def __init__(self, message: str, outputs: Any = None) -> None:
        super().__init__(message)
        self.outputs = outputs
        """What a run would have returned."""


class SdkError(VxError, RuntimeError):
    """The vendor's SDK is missing, or its driver failed."""

    exit_code = 3


class DriverError(SdkError):
    """The driver itself failed on a call: it refused, crashed or hung."""

    def __init__(self, message: str, what: str = "failed") -> None:
        super().__init__(message)
        self.what = what
        """The failure as the end of a sentence that starts with "the driver"."""


def choices_hint(name: str, choices: Iterable[str]) -> str:
    """A sentence offering the nearest valid name, and the list if it is short."""
    known = list(choices)
    nearest = difflib.get_close_matches(name.lower(), known, n=1) or difflib.get_close_matches(name, known, 1)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    listed = ", ".join(known[:16]) + (", ..." if len(known) > 16 else "")
    return f"{guess}The choices are: {listed or 'none'}."


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of our sentences."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
