"""Write a tensor operator once, compile it once, and run that binary everywhere."""

from dlop._errors import Error

__all__ = ["Error"]
