// How a batch's rows belong to its slots.
//
// A slot is one entry of `image_ids`: a row of flat columns, or an image of a padded or ragged batch.
#pragma once
#include "common/columns.cuh"

struct Layout {
  i64 slots;
  i64 width;                    // rows per slot: 1 for flat columns, N for [B, N]; unused with `offsets`
  OPTIONAL const i64* offsets;  // [slots + 1] first rows of a ragged batch, or null
  Column counts;                // [slots] rows in use in a padded batch
  Column valid;                 // [slots * width]
};

// `slot` is the answer for an earlier row, or 0.
DEVICE i64 slot_of(const Layout& layout, i64 row, i64 slot) {
  if (layout.offsets) {
    if (row < layout.offsets[slot + 1]) return slot;
    return partition_point(slot + 1, layout.slots, [&](i64 index) { return layout.offsets[index + 1] <= row; });
  }
  if (layout.width == 1) return row;
  return row >= (slot + 1) * layout.width ? row / layout.width : slot;
}

// Returns -1 for a count that is no whole number within the padded length.
DEVICE i64 rows_in_use(const Layout& layout, i64 slot) {
  i64 count = 0;
  return read_integer(layout.counts, slot, &count) && count >= 0 && count <= layout.width ? count : -1;
}

// The other columns of a row that is padding must not be read.
DEVICE bool is_in_use(const Layout& layout, i64 row, i64 slot) {
  if (layout.counts.data && row - slot * layout.width >= rows_in_use(layout, slot)) return false;
  return !layout.valid.data || read_number(layout.valid, row) != 0;
}
