// The steps around a library sort, and moving rows into an order.
#include "keys.cuh"

// The part of a key that falls into one 64-bit sort pass: the key shifted left by `shift`, or right if it is negative.
struct KeyPart {
  Key key;
  i64 shift;
};

DEVICE u64 place_key(const KeyPart& part, i64 row) {
  if (part.key.bits == 0) return 0;
  const u64 value = key_of(part.key, row);
  return part.shift >= 0 ? value << part.shift : value >> -part.shift;
}

KERNEL(pack_keys, KeyPart major, KeyPart middle, KeyPart minor,
       const i32* __restrict__ order,  // [N] from the passes before, or null on the first
       u64* __restrict__ packed) {     // [N]
  FOR_EACH(at) {
    const i64 row = order ? order[at] : at;
    packed[at] = place_key(major, row) | place_key(middle, row) | place_key(minor, row);
  }
}

KERNEL(chain_orders,
       const i32* __restrict__ earlier,  // [N] or null
       const i64* __restrict__ latest,   // [N] positions in `earlier`
       i32* __restrict__ order) {        // [N]
  FOR_EACH(at) order[at] = earlier ? earlier[latest[at]] : (i32)latest[at];
}

KERNEL(invert_order, const i32* __restrict__ order, i32* __restrict__ place) { FOR_EACH(at) place[order[at]] = at; }

// Where each segment begins in an order whose major key is the segment. One item per segment, and one for the end.
KERNEL(find_segments, Key segment, const i32* __restrict__ order, i64 rows, i32* __restrict__ starts) {
  FOR_EACH(wanted) starts[wanted] = first_not(0, rows, [&](i64 at) { return key_of(segment, order[at]) < (u64)wanted; });
}

template <typename Unit> DEVICE void copy_row(const void* source, i64 from, i64 units, void* target, i64 to) {
  for (i64 unit = 0; unit < units; ++unit) ((Unit*)target)[to * units + unit] = ((const Unit*)source)[from * units + unit];
}

KERNEL(take_rows, const void* source, i64 row_bytes, const i32* __restrict__ rows, void* target) {
  if (row_bytes == 4) FOR_EACH(at) copy_row<u32>(source, rows[at], 1, target, at);
  else if (row_bytes % 8 == 0) FOR_EACH(at) copy_row<u64>(source, rows[at], row_bytes / 8, target, at);
  else FOR_EACH(at) copy_row<u8>(source, rows[at], row_bytes, target, at);
}
