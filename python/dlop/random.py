"""The generator from which random ops draw, which `dlop.seed` restarts.

Until it is seeded, it starts from the system's entropy. Each forked child draws numbers of its own, which
repeat from run to run once the parent is seeded. Calls on PyTorch's tensors follow PyTorch's generator.
"""

from dlop._core.random import Key, get_state, next_key, set_state

__all__ = ["Key", "get_state", "next_key", "set_state"]
