"""Philox4x32-10 in NumPy, from the paper's definition, keyed as lib_api.h says."""

import numpy as np


def block(counter, key):
    words = [np.asarray(word, np.uint64) for word in counter]
    k0, k1 = key
    for _ in range(10):
        high0, low0 = np.divmod(words[0] * np.uint64(0xD2511F53), np.uint64(2**32))
        high1, low1 = np.divmod(words[2] * np.uint64(0xCD9E8D57), np.uint64(2**32))
        words = [high1 ^ words[1] ^ np.uint64(k0), low1, high0 ^ words[3] ^ np.uint64(k1), low0]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack(np.broadcast_arrays(*words), axis=-1).astype(np.uint32)


def bits(seed, offset, first, count, draw=0):
    groups = np.arange((first % 4 + count + 3) // 4, dtype=np.uint64) + np.uint64(first // 4)
    low = offset // 4 + draw
    words = block([low % 2**32, low >> 32, groups % 2**32, groups >> 32], [seed % 2**32, seed >> 32])
    return words.ravel()[first % 4 :][:count]


def uniform(words):
    return ((words >> 8) / 2**24).astype(np.float32)


def normal(first, second):
    u = (first >> 1 | 1).astype(np.float32).astype(np.float64) / 2**31
    return np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * uniform(second).astype(np.float64))
