"""The state of the generator, and the keys that it gives."""

import hashlib
import operator
import os
from typing import NamedTuple, SupportsIndex

from dlop import _native
from dlop._core.errors import ArgumentError

_MAX_DRAWS = 65536  # for one element of any op
_seeded = False
_forks = 0  # since the state was last set


class Key(NamedTuple):
    """Determines the random numbers of one call.

    `seed` picks a stream of numbers, and `offset`, a multiple of 4, is the position in that stream. If the
    call is one shard of a larger one, `first` is the index of the shard's first element.
    """

    seed: int
    offset: int = 0
    first: int = 0


Key.__module__ = "dlop.random"


def _word(value: SupportsIndex, subject: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**64:
        raise ArgumentError(f"{subject} must be an int from 0 to 2**64 - 1; got {value!r}")
    return operator.index(value)


def checked_key(key: object, subject: str = "") -> Key:
    """`key` once checked. A list serves too, since that is what a Key becomes in JSON."""
    if not isinstance(key, tuple | list) or len(key) != len(Key._fields):
        raise ArgumentError(f"{subject}must be a dlop.random.Key; got {key!r}")
    words = Key(*(_word(word, subject + name) for word, name in zip(key, Key._fields, strict=True)))
    if words.offset % 4:
        raise ArgumentError(f"{subject}offset must be a multiple of 4; got {words.offset}")
    return words


def seed(n: int) -> None:
    """Seed dlop's random generator, so that later random calls repeat from run to run."""
    set_state(Key(_word(n, "seed: 'n'")))


def get_state() -> Key:
    """The generator's whole state, which is also the key that the next random call will use."""
    return Key(*_native.next_key(0))


def set_state(state: Key) -> None:
    """Return to a state that `get_state` gave."""
    global _seeded, _forks
    words = checked_key(state, "set_state: 'state' ")
    _native.set_random_state(words.seed, words.offset)
    _seeded, _forks = True, 0


def next_key() -> Key:
    """Take a key that no other call will use, to give as `key=` to a random op and then to its `vjp`."""
    return Key(*_native.next_key(_MAX_DRAWS))


def _count_fork() -> None:
    global _forks
    _forks += 1


def _start() -> None:
    """A seeded parent gives each child a seed of its own, which is the same in every run."""
    global _forks
    lineage = repr((*get_state(), _forks)).encode()
    word = hashlib.blake2b(lineage, digest_size=8).digest() if _seeded else os.urandom(8)
    _native.set_random_state(int.from_bytes(word), 0)
    _forks = 0


_start()
os.register_at_fork(before=_count_fork, after_in_child=_start)
