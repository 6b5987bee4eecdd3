// Cuts each category's rows into chunks, so that one large category still fills the device.
//
// Cuts fall on the multiples of 2^shift, and category k's first chunk is (starts[k] >> shift) + k. So there are
// (rows >> shift) + K chunks, some of them empty, and neither the host nor the device needs a count from the other.
#pragma once
#include "common/prelude.cuh"

struct Chunks {
  i64 categories;     // K
  const i32* starts;  // [K + 1]
  i64 shift;
};

struct Chunk {
  i64 index, category, begin, end;
};

DEVICE i64 first_chunk(const Chunks& chunks, i64 category) {
  return (chunks.starts[category] >> chunks.shift) + category;
}

// Makes `chunk` the one with this index. It costs nothing if it is that already.
DEVICE void seek_chunk(const Chunks& chunks, i64 index, Chunk& chunk) {
  if (index == chunk.index) return;
  const i64 category =
      partition_point(1, chunks.categories, [&](i64 k) { return first_chunk(chunks, k) <= index; }) - 1;
  const i64 cut = (index - category) << chunks.shift;
  chunk.index = index;
  chunk.category = category;
  chunk.begin = maximum<i64>(cut, chunks.starts[category]);
  chunk.end = minimum<i64>(cut + (1ll << chunks.shift), chunks.starts[category + 1]);
}

// The rows of a chunk that lie ahead of `part`, a chunk of `parts`. Those cut the same rows at least as finely.
DEVICE Chunk chunk_ahead_of(const Chunks& chunks, const Chunks& parts, const Chunk& part) {
  const i64 cuts = (part.index - part.category) >> (chunks.shift - parts.shift);
  const i64 begin = maximum<i64>(cuts << chunks.shift, chunks.starts[part.category]);
  return {cuts + part.category, part.category, begin, minimum(part.begin, part.end)};
}
