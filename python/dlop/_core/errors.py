"""The exceptions that dlop raises."""


class Error(Exception):
    """The base of every exception that dlop raises."""

    __module__ = "dlop"


class ArgumentError(Error, TypeError, ValueError):
    """An argument has the wrong type, shape or value."""

    __module__ = "dlop"


class OutOfMemoryError(Error, MemoryError):
    """There is not enough memory for an output, or for an op's workspace."""

    __module__ = "dlop"


def blamed(error: BaseException, op: str, argument: str) -> BaseException:
    """`error`, which arose while reading or making one argument, as an exception that names it.

    A message of ours starts at the verb, as in "must be an array". Another library's is quoted.
    """
    if not isinstance(error, Exception):
        return error
    subject = f"{op}: '{argument}'"
    if isinstance(error, Error):
        return type(error)(f"{subject} {error}").with_traceback(error.__traceback__)
    reason = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, MemoryError):
        result: Error = OutOfMemoryError(f"{subject} does not fit in memory: {reason}")
    else:
        result = ArgumentError(f"{subject} cannot be used: {reason}")
    result.__cause__ = error
    return result
