// Cuts each category's rows into chunks, so that one large category still fills the device.
//
// Cuts fall on the multiples of `length`, and category k's first chunk is starts[k] / length + k. So there are
// rows / length + K chunks, some of them empty, and neither side needs a count from the other.
#pragma once
#include "common/prelude.cuh"

struct Chunks {
  i64 categories;     // K
  const i32* starts;  // [K + 1]
  i64 length;
};

struct Chunk {
  i64 category, begin, end;
};

DEVICE i64 first_chunk(const Chunks& chunks, i64 category) {
  return chunks.starts[category] / chunks.length + category;
}

DEVICE Chunk chunk_at(const Chunks& chunks, i64 index) {
  const i64 category =
      partition_point(1, chunks.categories, [&](i64 k) { return first_chunk(chunks, k) <= index; }) - 1;
  const i64 cut = (index - category) * chunks.length;
  return {category, maximum<i64>(cut, chunks.starts[category]),
          minimum<i64>(cut + chunks.length, chunks.starts[category + 1])};
}
