// Sort keys: a column read as unsigned integers of a known width.
#pragma once
#include "common/prelude.cuh"

// One of the two pointers is set. An index is cut to its low `bits`, so -1 sorts last; with 32 bits it is signed.
// A score sorts descending on its top `bits`: 35 hold every float32 exactly, 64 every float64.
struct Key {
  OPTIONAL const i32* indices;
  OPTIONAL const f64* scores;
  i64 bits;
};

DEVICE u64 index_key(i32 index, i64 bits) { return ((u32)index ^ 1u << 31) & ((1ull << bits) - 1); }

DEVICE u64 score_key(f64 score, i64 bits) {
  const u64 raw = bits_of(score + 0.0);  // -0 + 0 is +0, so the two zeros tie.
  return (raw >> 63 ? raw : ~raw ^ 1ull << 63) >> (64 - bits);
}

DEVICE u64 key_of(const Key& key, i64 row) {
  return key.scores ? score_key(key.scores[row], key.bits) : index_key(key.indices[row], key.bits);
}
