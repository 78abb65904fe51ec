from collections.abc import Callable
from typing import Any

def open(
    path: bytes,
    dtype_names: dict[str, str],
    make_exception: Callable[[int, bytes], Exception],
    helper_settings: Callable[[bool, bool], tuple[bool, bool]],
    /,
) -> None: ...
def open_autograd(sample: object, plain_keys: tuple[int, int], dtype: Callable[[str], object], /) -> bool: ...
def implement(
    namespace: str,
    name: str,
    handle: object,
    differentiate: Callable[..., Any] | None,
    record: Callable[..., Any],
    /,
) -> None: ...
