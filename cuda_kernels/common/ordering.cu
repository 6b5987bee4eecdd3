// The steps around a library sort, and moving rows into an order.
#include "common/keys.cuh"

// The part of a key that falls into one 64-bit sort pass: the key shifted left by `shift`, or right if it is negative.
struct KeyPart {
  Key key;
  i64 shift;
};

DEVICE u64 shifted_key(const KeyPart& part, i64 row) {
  if (part.key.bits == 0) return 0;
  const u64 value = key_of(part.key, row);
  return part.shift >= 0 ? value << part.shift : value >> -part.shift;
}

KERNEL(pack_keys, KeyPart major, KeyPart middle, KeyPart minor,
       OPTIONAL const i32* __restrict__ order,  // [N] from the passes before, or null on the first
       u64* __restrict__ packed) {              // [N]
  FOR_EACH(position) {
    const i64 row = order ? order[position] : position;
    packed[position] = shifted_key(major, row) | shifted_key(middle, row) | shifted_key(minor, row);
  }
}

KERNEL(chain_orders,
       OPTIONAL const i32* __restrict__ earlier,  // [N] or null
       const i64* __restrict__ latest,            // [N] positions in `earlier`
       i32* __restrict__ order) {                 // [N]
  FOR_EACH(position) order[position] = earlier ? earlier[latest[position]] : (i32)latest[position];
}

KERNEL(invert_order, const i32* __restrict__ order, i32* __restrict__ inverse) {
  FOR_EACH(position) inverse[order[position]] = position;
}

// Finds where each segment begins in an order whose major key is the segment. There is one item per segment, and one
// for the end.
KERNEL(find_segments, Key key, const i32* __restrict__ order, i64 rows, i32* __restrict__ starts) {
  FOR_EACH(wanted)
    starts[wanted] = partition_point(0, rows, [&](i64 position) { return key_of(key, order[position]) < (u64)wanted; });
}

template <typename Unit>
DEVICE void copy_row(const void* source, i64 from, i64 units, void* target, i64 to) {
#pragma unroll 1
  for (i64 unit = 0; unit < units; ++unit)
    ((Unit*)target)[to * units + unit] = ((const Unit*)source)[from * units + unit];
}

KERNEL(take_rows, const void* source, i64 row_bytes, const i32* __restrict__ rows, void* target) {
  if (row_bytes == 4)
    FOR_EACH(position) copy_row<u32>(source, rows[position], 1, target, position);
  else if (row_bytes % 8 == 0)
    FOR_EACH(position) copy_row<u64>(source, rows[position], row_bytes / 8, target, position);
  else
    FOR_EACH(position) copy_row<u8>(source, rows[position], row_bytes, target, position);
}
