// The CUDA source that every row kernel starts with. It follows the kernel's settings: R, the type that rows
// are computed in; Index; kThreads; kGroup, the threads that share a row; and kWidth, a packet's elements.
#pragma once

namespace dlop::impl::expr {

inline constexpr const char* kRowElements = R"(
typedef long long Size;
struct F16 { unsigned short bits; };
struct Bf16 { unsigned short bits; };
template <class To, class T> __device__ inline To widen(T from) { return (To)from; }
template <class To> __device__ inline To widen(Bf16 from) { return __uint_as_float((unsigned)from.bits << 16); }
template <class To> __device__ inline To widen(F16 half) {
  const unsigned short from = half.bits;
  float to;
  asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from));
  return to;
}
template <class From, class T> __device__ inline void narrow(From x, T& to) {
  const T most = (T)-1 > 0 ? (T)-1 : (T)((1ULL << (8 * sizeof(T) - 1)) - 1), least = (T)~most;
  to = x != x ? 0 : x <= (From)least ? least : x >= (From)most ? most : (T)x;
}
template <class From> __device__ inline void narrow(From x, bool& to) { to = x != 0; }
template <class From> __device__ inline void narrow(From x, float& to) { to = (float)x; }
template <class From> __device__ inline void narrow(From x, double& to) { to = x; }
template <class From> __device__ inline void narrow(From x, F16& half) {
  const float from = (float)x;
  unsigned short to;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to) : "f"(from));
  half.bits = to;
}
template <class From> __device__ inline void narrow(From x, Bf16& half) {
  const float from = (float)x;
  unsigned short to;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to) : "f"(from));
  half.bits = to;
}

// One instruction rounds two numbers, several times faster than the one above rounds one.
__device__ inline unsigned narrow_two(const float (&from)[2], F16) {
  unsigned to;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(to) : "f"(from[1]), "f"(from[0]));
  return to;
}
__device__ inline unsigned narrow_two(const float (&from)[2], Bf16) {
  unsigned to;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(to) : "f"(from[1]), "f"(from[0]));
  return to;
}

// Neighbouring elements, which a thread moves in accesses of up to 16 bytes.
template <class T, int Width>
struct alignas(Width * sizeof(T) < 16 ? Width * sizeof(T) : 16) Packet {
  T items[Width];
  __device__ R get(int k) const { return widen<R>(items[k]); }
  __device__ void set(const R* from) {
#pragma unroll
    for (int k = 0; k < Width; ++k) narrow(from[k], items[k]);
  }
};
// Halves stay in whole words, since the compiler would give each a register.
template <class T>
struct alignas(16) Halves {
  unsigned words[4];
  __device__ R get(int k) const { return widen<R>(T{(unsigned short)(words[k / 2] >> k % 2 * 16)}); }
  __device__ void set(const R* from) {
#pragma unroll
    for (int k = 0; k < 4; ++k) words[k] = narrow_two({(float)from[2 * k], (float)from[2 * k + 1]}, T{});
  }
};
template <> struct Packet<F16, 8> : Halves<F16> {};
template <> struct Packet<Bf16, 8> : Halves<Bf16> {};

template <class T>
struct Row {
  T* data;
  Size stride;

  template <int Width> using Of = Packet<T, Width>;
  __device__ Row part(double start, double step) const { return {data + (Size)start * stride, (Size)step * stride}; }
  __device__ bool has_packets() const { return stride == 1 && (unsigned long long)data % alignof(Of<kWidth>) == 0; }
  // A width above 1 needs has_packets().
  template <int Width>
  __device__ Of<Width>& at(Index i) const { return *(Of<Width>*)(data + (Width > 1 ? i : i * stride)); }
  template <int Width>
  __device__ void store(Index i, const R (&from)[Width]) const {
    Of<Width> packet;
    packet.set(from);
    at<Width>(i) = packet;
  }
  template <int Width>
  __device__ void add(Index i, R (&more)[Width]) const {
    const Of<Width> sums = at<Width>(i);
#pragma unroll
    for (int k = 0; k < Width; ++k) more[k] += sums.get(k);
    store(i, more);
  }
  __device__ double take(double at, double length) const {
    return at >= 0 && at < length ? widen<double>(data[(Size)at * stride]) : 0;
  }
};

template <class T, int Depth>
struct Tensor {
  T* data;
  Size stride;
  Size totals;
  Size sizes[Depth];
  Size strides[Depth];

  __device__ Row<T> row(Size i) const {
    Size offset = 0;
#pragma unroll
    for (int d = Depth - 1; d >= 0; --d) {
      const Size rest = d > 0 ? i / sizes[d] : 0;
      offset += (i - rest * sizes[d]) * strides[d];
      i = rest;
    }
    return {data + offset, stride};
  }
};
)";

inline constexpr const char* kRowGroups = R"(
// Those of the group in this warp.
__device__ inline unsigned lanes_of_group() {
  return kGroup >= 32 ? ~0u : ((1u << kGroup % 32) - 1) << threadIdx.x % 32 / kGroup * kGroup;
}
__device__ inline void wait_for_group() { if (kGroup <= 32) __syncwarp(lanes_of_group()); else __syncthreads(); }

template <int Width> struct Wide { static constexpr int kValue = Width; };

// The group goes along a row in packets if it can, and over the rest an element at a time. A call of `pass`
// takes `Count` packets or elements, of which the first is at `at`, and none from `end` on.
template <int Count, class Pass>
__device__ __forceinline__ void sweep(Index length, bool has_packets, const Pass& pass) {
  const Index lane = threadIdx.x % kGroup, whole = has_packets ? length - length % kWidth : 0;
#pragma unroll 1
  for (Index at = lane * kWidth; at < whole; at += Count * kGroup * kWidth) pass(Wide<kWidth>{}, at, whole);
#pragma unroll 1
  for (Index at = whole + lane; at < length; at += Count * kGroup) pass(Wide<1>{}, at, length);
}

struct Sum {
  template <class V> __device__ static V of(V a, V b) { return a + b; }
  __device__ static double none() { return 0; }
};
struct Max {
  __device__ static double of(double a, double b) { return b > a || b != b ? b : a; }
  __device__ static float of(float a, float b) {
    const float from[2] = {a, b};
    float to;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(to) : "f"(from[0]), "f"(from[1]));
    return to;
  }
  __device__ static R none() { return (R)__longlong_as_double(0xfff0000000000000ULL); }
};

template <class How, class V, int Width>
__device__ inline void fold(V& total, const R (&more)[Width]) {
  R part = more[0];
#pragma unroll
  for (int k = 1; k < Width; ++k) part = How::of(part, more[k]);
  total = How::of(total, (V)part);
}

// Each of the neighbouring `Lanes` threads gets the same number.
template <class How, int Lanes, class V>
__device__ inline V across_lanes(V x) {
#pragma unroll
  for (int gap = Lanes / 2; gap > 0; gap /= 2) x = How::of(x, (V)__shfl_xor_sync(lanes_of_group(), x, gap));
  return x;
}

template <class How, class V>
__device__ inline V across_group(V x) {
  constexpr int kWarps = kThreads / 32;
  x = across_lanes<How, (kGroup < 32 ? kGroup : 32)>(x);
  if (kGroup <= 32) return x;
  __shared__ V of_warps[kWarps];
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  return across_lanes<How, kWarps>(of_warps[threadIdx.x % kWarps]);
}

// The first group to fail a check fills in the whole report.
__device__ inline void report(double* fault, double check, double index, double length) {
  if (atomicCAS((unsigned long long*)fault, 0ULL, (unsigned long long)__double_as_longlong(check)) != 0) return;
  fault[1] = index;
  fault[2] = length;
}

// In a template, each dtype would take shared memory of its own.
__device__ inline double* room_for_parts() {
  __shared__ double parts[kThreads];
  return parts;
}

// A block adds up kColumns of the groups' totals, and its threads share the groups.
template <class T>
__device__ inline void add_up(const R* totals, Size groups, Size apart, Size length, Row<T> to) {
  double* const parts = room_for_parts();
  const Size column = (Size)blockIdx.x * kColumns + threadIdx.x % kColumns;
  double sum = 0;
  if (column < length) {
#pragma unroll 8
    for (Size group = threadIdx.x / kColumns; group < groups; group += kThreads / kColumns)
      sum += totals[group * apart + column];
  }
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kColumns || column >= length) return;
  for (int other = kColumns; other < kThreads; other += kColumns) sum += parts[other + threadIdx.x];
  narrow(sum, to.data[column * to.stride]);
}
)";

}  // namespace dlop::impl::expr
