// The CPU half of prelude.cuh. A kernel becomes a function over a range of items, with an exported entry point that
// takes its arguments as one packed buffer.
#pragma once

#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#define DEVICE inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))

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

template <typename T>
DEVICE T atomic_load(const T* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}
template <typename T>
DEVICE T atomic_add(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
template <typename T>
DEVICE T atomic_or(T* address, T value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
template <typename T>
DEVICE T atomic_swap_if(T* address, T expected, T value) {
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
template <typename T>
DEVICE T atomic_exchange(T* address, T value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}
DEVICE u64 atomic_min(u64* address, u64 value) {
  u64 old = atomic_load(address);
  while (value < old && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}
DEVICE u64 atomic_max(u64* address, u64 value) {
  u64 old = atomic_load(address);
  while (value > old && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

DEVICE int lowest_bit(u64 word) { return __builtin_ctzll(word); }
DEVICE int leading_zeros(u32 word) { return __builtin_clz(word); }
DEVICE int count_bits(u64 word) { return __builtin_popcountll(word); }
DEVICE u64 bits_of(f64 value) { return load<u64>((const char*)&value); }
DEVICE f64 from_bits(u64 bits) { return load<f64>((const char*)&bits); }
DEVICE f64 widen_float32(u32 bits) { return load<float>((const char*)&bits); }
