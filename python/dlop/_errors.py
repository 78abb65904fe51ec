"""The exceptions that dlop raises."""


class Error(Exception):
    """The base of every exception that dlop raises."""

    __module__ = "dlop"
