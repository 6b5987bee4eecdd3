// The CPU half of prelude.cuh. A kernel becomes a function over a range of items, with an exported entry point that
// takes its arguments as one packed buffer.
//
// It needs only standard C++20, and no system header. A compiler that does not know the gnu:: attributes ignores them.
#pragma once

#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#define DEVICE [[gnu::always_inline]] inline
#define EXPORT extern "C" [[gnu::visibility("default")]]
#define __restrict__ __restrict  // Every compiler takes this spelling.

struct ItemRange {
  i64 begin, end;
};

#define KERNEL(name, ...)                                                                              \
  static void name(ItemRange, __VA_ARGS__);                                                            \
  EXPORT void kernel_##name(ItemRange items, const char* packed) { call_packed(name, items, packed); } \
  static void name(const ItemRange items, __VA_ARGS__)
#define ITEMS_END items.end
#define FOR_EACH(item) for (i64 item = items.begin; item < items.end; ++item)

#define FOR_EACH_GROUP FOR_EACH

const int LANES = 1;
DEVICE int lane() { return 0; }
DEVICE u32 ballot(bool vote) { return vote; }
template <typename T>
DEVICE T shuffle(T value, int) {
  return value;
}
DEVICE void sync_lanes() {}

// NumPy arrays may be unaligned.
template <typename T>
DEVICE T load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename... Parameters>
void call_packed(void (*kernel)(ItemRange, Parameters...), ItemRange items, const char* packed) {
  const auto take = [&](size_t bytes) { return std::exchange(packed, packed + bytes); };
  // The elements of a braced list are evaluated in order.
  std::apply(kernel, std::tuple<ItemRange, Parameters...>{items, load<Parameters>(take(sizeof(Parameters)))...});
}

// std::atomic_ref would do this, but Apple's library has had it only since 2025.
template <typename T>
DEVICE std::atomic<T>& as_atomic(const T* address) {
  static_assert(sizeof(std::atomic<T>) == sizeof(T) && std::atomic<T>::is_always_lock_free);
  return *(std::atomic<T>*)address;
}
constexpr auto RELAXED = std::memory_order_relaxed;

template <typename T>
DEVICE T atomic_load(const T* address) {
  return as_atomic(address).load(RELAXED);
}
template <typename T>
DEVICE T atomic_add(T* address, T value) {
  return as_atomic(address).fetch_add(value, RELAXED);
}
template <typename T>
DEVICE T atomic_or(T* address, T value) {
  return as_atomic(address).fetch_or(value, RELAXED);
}
template <typename T>
DEVICE T atomic_swap_if(T* address, T expected, T value) {
  as_atomic(address).compare_exchange_strong(expected, value, RELAXED);
  return expected;
}
template <typename T>
DEVICE T atomic_exchange(T* address, T value) {
  return as_atomic(address).exchange(value, RELAXED);
}
DEVICE u64 atomic_min(u64* address, u64 value) {
  u64 old = atomic_load(address);
  while (value < old && !as_atomic(address).compare_exchange_weak(old, value, RELAXED)) {
  }
  return old;
}
DEVICE u64 atomic_max(u64* address, u64 value) {
  u64 old = atomic_load(address);
  while (value > old && !as_atomic(address).compare_exchange_weak(old, value, RELAXED)) {
  }
  return old;
}

// The standard library has no such hint.
DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

DEVICE int lowest_bit(u64 word) { return std::countr_zero(word); }
DEVICE int leading_zeros(u32 word) { return std::countl_zero(word); }
DEVICE int count_bits(u64 word) { return std::popcount(word); }
DEVICE u64 bits_of(f64 value) { return load<u64>((const char*)&value); }
DEVICE f64 from_bits(u64 bits) { return load<f64>((const char*)&bits); }
DEVICE f64 widen_float32(u32 bits) { return load<float>((const char*)&bits); }
