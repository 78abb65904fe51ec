import json
import os

import numpy as np
import pytest

import dlop

ONES = np.ones(64, "f")


@pytest.fixture
def ops(plugin):
    return plugin("dropout")


def test_seeding_and_restoring(ops):
    dlop.seed(1)
    first = ops.uniform(ONES)
    state = json.dumps(dlop.random.get_state())
    second = ops.uniform(ONES)
    assert not np.array_equal(first, second)
    dlop.random.set_state(json.loads(state))
    assert np.array_equal(ops.uniform(ONES), second)
    dlop.seed(1)
    assert np.array_equal(ops.uniform(ONES), first)


def test_a_key_replays_and_leaves_the_generator_alone(ops):
    key = dlop.random.next_key()
    state = dlop.random.get_state()
    y = ops.dropout(ONES, key=key)
    assert np.array_equal(ops.dropout.vjp(ONES, ONES, key=key), y)
    assert dlop.random.get_state() == state
    assert not np.array_equal(ops.dropout(ONES), y)
    assert np.array_equal(ops.dropout(ONES[8:], key=key._replace(first=8)), y[8:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.dropout.vjp(ONES, ONES), "dropout: 'key' is required"),
        (lambda ops: ops.dropout(ONES, key=3), r"dropout: 'key' must be a dlop\.random\.Key"),
        (lambda ops: ops.dropout(ONES, key=dlop.random.Key(0, 1)), "offset must be a multiple of 4"),
        (lambda ops: dlop.seed(-1), "seed: 'n' must be an int from 0"),
        (lambda ops: dlop.set_num_threads(1.5), "set_num_threads: 'n' must be an int"),
    ],
)
def test_bad_keys_and_settings(ops, call, message):
    with pytest.raises(dlop.ArgumentError, match=message):
        call(ops)


def drawn_in_a_fork(ops, depth=1):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, ops.uniform(ONES).tobytes() if depth == 1 else drawn_in_a_fork(ops, depth - 1))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        return pipe.read()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_fork_has_its_own_numbers_and_the_run_repeats(ops):
    def run(seed):
        dlop.seed(seed)
        return [*(drawn_in_a_fork(ops, depth) for depth in (1, 1, 2, 1)), ops.uniform(ONES).tobytes()]

    first = run(0)
    assert {len(each) for each in first} == {ONES.nbytes}
    assert len({*first, *run(1)}) == 10
    assert run(0) == first
    dlop.seed(0)
    assert ops.uniform(ONES).tobytes() == first[-1]
