"""The generator from which random ops draw, which `dlop.seed` restarts.

Until it is seeded, it starts from the system's entropy, and afresh in each forked child. Once it is
seeded, a forked child carries on from its parent's state.
"""

from dlop._core.random import Key, get_state, next_key, set_state

__all__ = ["Key", "get_state", "next_key", "set_state"]
