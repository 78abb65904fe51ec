/* Philox4x32-10 random numbers, for C99, C++ and CUDA device code.
 *
 * Each element of a call has its own draws, numbered from 0, of 32 bits each. A value depends only on the
 * key, the element and the draw, never on threads, grid or device. An op declares how many draws it uses.
 *
 *   bits      1 draw
 *   uniform   1 draw: a multiple of 2^-24 in [0, 1)
 *   normal    2 draws, `draw` and the next: Box-Muller, within 6.6 of zero
 *
 * Bits and uniforms are the same everywhere; normals agree to 1e-5. A key with `on_device` set may be used
 * only by code that runs on the call's device.
 */
#ifndef DLOP_PLUGIN_PHILOX_H_
#define DLOP_PLUGIN_PHILOX_H_

#include <dlop/plugin/cpu.h>
#include <lib_api.h>
#include <string.h>

#ifdef __CUDACC__
#define DLOP_PHILOX_FUNCTION_ static __host__ __device__ inline
#else
#define DLOP_PHILOX_FUNCTION_ static inline
#endif

#define DLOP_PHILOX_MULTIPLIER_0_ UINT32_C(0xD2511F53)
#define DLOP_PHILOX_MULTIPLIER_1_ UINT32_C(0xCD9E8D57)
#define DLOP_PHILOX_KEY_STEP_0_ UINT32_C(0x9E3779B9)
#define DLOP_PHILOX_KEY_STEP_1_ UINT32_C(0xBB67AE85)

typedef struct DlopRandomBlock {
  uint32_t words[4];
} DlopRandomBlock;

/* The same key with what `on_device` says folded in, for a kernel that seeds a generator of its own. */
DLOP_PHILOX_FUNCTION_ DlopRandomKey dlop_random_resolve(DlopRandomKey key) {
  if (key.on_device) {
    key.seed = key.on_device[0];
    key.offset += key.on_device[1];
    key.on_device = NULL; /* NOLINT(modernize-use-nullptr) */
  }
  return key;
}

/* One draw of four elements at once: those whose `key.first + element` is 4 * group to 4 * group + 3. */
DLOP_PHILOX_FUNCTION_ DlopRandomBlock dlop_random_block(DlopRandomKey key, uint64_t group, uint32_t draw) {
  key = dlop_random_resolve(key);
  const uint64_t low = key.offset / 4 + draw;
  uint32_t k0 = (uint32_t)key.seed, k1 = (uint32_t)(key.seed >> 32);
  DlopRandomBlock c = {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)group, (uint32_t)(group >> 32)}};
  for (int pass = 0; pass < 10; ++pass, k0 += DLOP_PHILOX_KEY_STEP_0_, k1 += DLOP_PHILOX_KEY_STEP_1_) {
    const uint64_t p0 = (uint64_t)c.words[0] * DLOP_PHILOX_MULTIPLIER_0_;
    const uint64_t p1 = (uint64_t)c.words[2] * DLOP_PHILOX_MULTIPLIER_1_;
    c.words[0] = (uint32_t)(p1 >> 32) ^ c.words[1] ^ k0;
    c.words[1] = (uint32_t)p1;
    c.words[2] = (uint32_t)(p0 >> 32) ^ c.words[3] ^ k1;
    c.words[3] = (uint32_t)p0;
  }
  return c;
}

DLOP_PHILOX_FUNCTION_ float dlop_uniform_from_bits(uint32_t bits) {
  return (float)(int32_t)(bits >> 8) * (1.0f / 16777216.0f);
}

/* sqrt(-2 log u) cos(2 pi v), where u is (first / 2 | 1) / 2^31 rounded to float, and v is second's uniform.
 * It has no branch and calls no library, so loops over it become vector code. */
DLOP_PHILOX_FUNCTION_ float dlop_normal_from_bits(uint32_t first, uint32_t second) {
  /* u = m 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 artanh((m - 1) / (m + 1)). */
  float m = (float)(int32_t)(first >> 1 | 1);
  uint32_t word;
  memcpy(&word, &m, sizeof word);
  const uint32_t exponent = (word - 0x3f3504f3) >> 23;
  word -= exponent << 23;
  memcpy(&m, &word, sizeof m);
  const float s = (m - 1) / (m + 1), s2 = s * s;
  const float artanh = s * (1 + s2 * (1.0f / 3 + s2 * (1.0f / 5 + s2 * (1.0f / 7 + s2 * (1.0f / 9)))));
  const float square = (float)(31 - (int32_t)exponent) * 1.38629436f - 4 * artanh;

  /* Newton's method for the reciprocal root, from a guess that halves the exponent. */
  float r;
  memcpy(&word, &square, sizeof word);
  word = 0x5f375a86 - (word >> 1);
  memcpy(&r, &word, sizeof r);
  r *= 1.5f - 0.5f * square * r * r;
  r *= 1.5f - 0.5f * square * r * r;
  r *= 1.5f - 0.5f * square * r * r;

  /* cos(2 pi v) = sin(x) for x = 2 pi (|v - 1/2| - 1/4), which is within pi / 2 of zero. */
  const int32_t turn = (int32_t)(second >> 8) - (1 << 23);
  const float x = (float)((turn < 0 ? -turn : turn) - (1 << 22)) * (6.28318531f / 16777216.0f), x2 = x * x;
  const float tail = 1.0f / 5040 - x2 * (1.0f / 362880 - x2 * (1.0f / 39916800));
  return square * r * x * (1 - x2 * (1.0f / 6 - x2 * (1.0f / 120 - x2 * tail)));
}

DLOP_PHILOX_FUNCTION_ uint32_t dlop_random_bits(DlopRandomKey key, int64_t element, uint32_t draw) {
  const uint64_t index = key.first + (uint64_t)element;
  return dlop_random_block(key, index / 4, draw).words[index % 4];
}

DLOP_PHILOX_FUNCTION_ float dlop_random_uniform(DlopRandomKey key, int64_t element, uint32_t draw) {
  return dlop_uniform_from_bits(dlop_random_bits(key, element, draw));
}

DLOP_PHILOX_FUNCTION_ float dlop_random_normal(DlopRandomKey key, int64_t element, uint32_t draw) {
  return dlop_normal_from_bits(dlop_random_bits(key, element, draw),
                               dlop_random_bits(key, element, draw + 1));
}

/* The bulk forms work on whole batches, so that a value is the same at any position in a range. */
enum { DLOP_PHILOX_BATCH_ = 128 };
enum { DLOP_PHILOX_BITS_, DLOP_PHILOX_UNIFORM_, DLOP_PHILOX_NORMAL_ };
typedef void (*DlopPhiloxBatch_)(const DlopRandomKey* key, uint64_t group, uint32_t draw, uint32_t* words);

static inline void dlop_philox_batch_(const DlopRandomKey* key, uint64_t group, uint32_t draw,
                                      uint32_t* words) {
  for (unsigned i = 0; i < DLOP_PHILOX_BATCH_ / 4; ++i) {
    const DlopRandomBlock block = dlop_random_block(*key, group + i, draw);
    memcpy(words + 4 * i, &block, sizeof block);
  }
}

__attribute__((always_inline)) static inline void dlop_philox_fill_with_(DlopPhiloxBatch_ batch, int kind,
                                                                         DlopRandomKey key, int64_t begin,
                                                                         int64_t count, uint32_t draw,
                                                                         char* to) {
  uint32_t bits[DLOP_PHILOX_BATCH_], more[DLOP_PHILOX_BATCH_];
  float values[DLOP_PHILOX_BATCH_];
  key = dlop_random_resolve(key);
  for (uint64_t index = key.first + (uint64_t)begin; count > 0;) {
    batch(&key, index / 4, draw, bits);
    if (kind == DLOP_PHILOX_UNIFORM_) {
      for (int i = 0; i < DLOP_PHILOX_BATCH_; ++i) values[i] = dlop_uniform_from_bits(bits[i]);
    } else if (kind == DLOP_PHILOX_NORMAL_) {
      batch(&key, index / 4, draw + 1, more);
      for (int i = 0; i < DLOP_PHILOX_BATCH_; ++i) values[i] = dlop_normal_from_bits(bits[i], more[i]);
    }
    const char* made = kind == DLOP_PHILOX_BITS_ ? (const char*)bits : (const char*)values;
    const int64_t skip = (int64_t)(index % 4);
    const int64_t taken = count < DLOP_PHILOX_BATCH_ - skip ? count : DLOP_PHILOX_BATCH_ - skip;
    if (taken == DLOP_PHILOX_BATCH_) { /* a fixed size makes this a few vector moves */
      for (int i = 0; i < 4 * DLOP_PHILOX_BATCH_; ++i) to[i] = made[i];
    } else {
      memcpy(to, made + 4 * skip, (size_t)(4 * taken));
    }
    to += 4 * taken;
    index += (uint64_t)taken;
    count -= taken;
  }
}

#ifdef DLOP_AVX2
/* A word of four blocks, each in the low half of a lane. The multiply ignores the high halves. */
typedef uint64_t DlopPhiloxLanes_ __attribute__((vector_size(32)));
typedef int DlopPhiloxHalves_ __attribute__((vector_size(32)));
#define DLOP_PHILOX_MULTIPLY_(a, b) \
  ((DlopPhiloxLanes_)__builtin_ia32_pmuludq256((DlopPhiloxHalves_)(a), (DlopPhiloxHalves_)(b)))

DLOP_AVX2 static inline void dlop_philox_batch_avx2_(const DlopRandomKey* key, uint64_t group, uint32_t draw,
                                                     uint32_t* words) {
  /* The lanes are in the order that makes the final interleaving two instructions. */
  const DlopPhiloxLanes_ zero = {0, 0, 0, 0}, order = {0, 2, 1, 3};
  const DlopPhiloxLanes_ m0 = zero + DLOP_PHILOX_MULTIPLIER_0_, m1 = zero + DLOP_PHILOX_MULTIPLIER_1_;
  const uint64_t low = key->offset / 4 + draw, seed = key->seed;
  for (unsigned i = 0; i < DLOP_PHILOX_BATCH_ / 4; i += 8) {
    /* Two sets of lanes at once hide the multiply's latency. */
    DlopPhiloxLanes_ c0[2], c1[2], c2[2], c3[2];
    for (unsigned set = 0; set < 2; ++set) {
      c0[set] = zero + low;
      c1[set] = c0[set] >> 32;
      c2[set] = order + (group + i + 4 * set);
      c3[set] = c2[set] >> 32;
    }
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
    for (uint64_t pass = 0; pass < 10; ++pass) {
      for (unsigned set = 0; set < 2; ++set) {
        const DlopPhiloxLanes_ p0 = DLOP_PHILOX_MULTIPLY_(c0[set], m0),
                               p1 = DLOP_PHILOX_MULTIPLY_(c2[set], m1);
        c0[set] = (p1 >> 32) ^ (c1[set] ^ (seed + pass * DLOP_PHILOX_KEY_STEP_0_));
        c2[set] = (p0 >> 32) ^ (c3[set] ^ ((seed >> 32) + pass * DLOP_PHILOX_KEY_STEP_1_));
        c1[set] = p1;
        c3[set] = p0;
      }
    }
    for (unsigned set = 0; set < 2; ++set) {
      const DlopPhiloxLanes_ a = (c0[set] & UINT32_MAX) | c1[set] << 32,
                             b = (c2[set] & UINT32_MAX) | c3[set] << 32;
      const DlopPhiloxLanes_ front = {a[0], b[0], a[2], b[2]}, back = {a[1], b[1], a[3], b[3]};
      memcpy(words + 4 * i + 16 * set, &front, sizeof front);
      memcpy(words + 4 * i + 16 * set + 8, &back, sizeof back);
    }
  }
}

DLOP_AVX2 static inline void dlop_philox_fill_avx2_(int kind, DlopRandomKey key, int64_t begin, int64_t count,
                                                    uint32_t draw, char* to) {
  dlop_philox_fill_with_(dlop_philox_batch_avx2_, kind, key, begin, count, draw, to);
}
#endif

static inline void dlop_philox_fill_(int kind, DlopRandomKey key, int64_t begin, int64_t count, uint32_t draw,
                                     char* to) {
#ifdef DLOP_AVX2
  if (dlop_cpu_has_avx2()) {
    dlop_philox_fill_avx2_(kind, key, begin, count, draw, to);
    return;
  }
#endif
  dlop_philox_fill_with_(dlop_philox_batch_, kind, key, begin, count, draw, to);
}

/* The fast forms for the CPU. Each writes the values of `count` elements, starting with element `begin`. */
static inline void dlop_random_fill_bits(DlopRandomKey key, int64_t begin, int64_t count, uint32_t draw,
                                         uint32_t* to) {
  dlop_philox_fill_(DLOP_PHILOX_BITS_, key, begin, count, draw, (char*)to);
}

static inline void dlop_random_fill_uniform(DlopRandomKey key, int64_t begin, int64_t count, uint32_t draw,
                                            float* to) {
  dlop_philox_fill_(DLOP_PHILOX_UNIFORM_, key, begin, count, draw, (char*)to);
}

static inline void dlop_random_fill_normal(DlopRandomKey key, int64_t begin, int64_t count, uint32_t draw,
                                           float* to) {
  dlop_philox_fill_(DLOP_PHILOX_NORMAL_, key, begin, count, draw, (char*)to);
}

#endif /* DLOP_PLUGIN_PHILOX_H_ */
