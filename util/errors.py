"""The exception for errors that a user can correct, and checks that raise it."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """An error in a user's settings or files. Its message names the location, the cause and the remedy.

    The commands print it as one line, without a traceback.
    """


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` if `condition` is false."""
    if not condition:
        raise UserError(message)


def check_format_version(version: object, max_version: int, location: object) -> None:
    """Raise `UserError` unless `version`, read from the file `location`, is an integer from 1 to `max_version`."""
    if type(version) is not int or version < 1:
        raise UserError(f"{location} has no format version, so it is damaged or inkmae did not write it.")
    require(
        version <= max_version,
        f"{location} has format version {version}, but this inkmae reads versions up to {max_version}. Upgrade inkmae.",
    )


@contextmanager
def wrap_config_errors(location: object) -> Iterator[None]:
    """Re-raise errors from building an object out of stored settings as a `UserError` that starts with `location`."""
    try:
        yield
    except UserError as error:
        if str(error).startswith(str(location)):
            raise
        raise UserError(f"{location}: {error}") from error
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        raise UserError(f"{location} has settings that describe no model ({error!r:.200}).") from error
