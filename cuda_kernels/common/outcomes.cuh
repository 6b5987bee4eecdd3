// What a stored detection counts as in one criterion. Every analysis reads the store through this.
#pragma once
#include "common/grid.cuh"
#include "common/stored.cuh"

// NOT_COUNTED is the protocol's ignored detection: matched to an ignored GT, or unmatched and outside the range.
enum Outcome { TRUE_POSITIVE, FALSE_POSITIVE, NOT_COUNTED, UNSCORED };

// These two take the same bits of the stored flags and of `Grid::inside`, for any number of criteria or rows at once.
DEVICE u64 true_positives(u64 matched, u64 ignored) { return matched & ~ignored; }
DEVICE u64 false_positives(u64 matched, u64 inside) { return ~matched & inside; }

// The store's detections, and which of them an analysis covers.
struct Judged : Stored {
  OPTIONAL const u32* image_weight;  // [I] 0 for an image that is left out, or null
  i64 cap;
  i64 categories;  // A protocol sets detections aside under this index.
  i64 use_cats;
  f64 min_score;
  OPTIONAL const f64* class_min_score;  // [categories] in the place of `min_score`, or null
};

DEVICE f64 min_score_of(const Judged& rows, i32 category) {
  return rows.class_min_score ? rows.class_min_score[category] : rows.min_score;
}

DEVICE bool is_scored(const Judged& rows, i64 row) {
  // A pose that takes no part, having no visible keypoint, is stored with the last score and below every area range.
  if (rows.score[row] == LAST_SCORE && rows.size[row] == 0) return false;
  return rows.rank[row] < rows.cap && rows.category[row] < rows.categories &&
         rows.score[row] >= min_score_of(rows, rows.category[row]) &&
         (!rows.image_weight || rows.image_weight[rows.image[row]]);
}

// Returns the row's position on the results' category axis.
DEVICE i32 class_of(const Judged& rows, i64 row) { return rows.use_cats ? rows.category[row] : 0; }

// Reads one bit of the column `matched` or `ignored`.
DEVICE bool flag_at(const Grid& grid, const u8* flags, i64 row, i64 criterion) {
  return flags[row * grid.flag_bytes + (criterion >> 3)] >> (criterion & 7) & 1;
}

// Whether a size class lies in the criterion's area range.
DEVICE bool size_counts_at(const Grid& grid, u16 size, i64 criterion) {
  return grid.inside[size * grid.words + (criterion >> 6)] >> (criterion & 63) & 1;
}

DEVICE u8 outcome_of(const Judged& rows, const Grid& grid, i64 row, i64 criterion) {
  if (!is_scored(rows, row)) return UNSCORED;
  if (flag_at(grid, rows.matched, row, criterion))
    return flag_at(grid, rows.ignored, row, criterion) ? NOT_COUNTED : TRUE_POSITIVE;
  return size_counts_at(grid, rows.size[row], criterion) ? FALSE_POSITIVE : NOT_COUNTED;
}

// Counts at how many of an area range's thresholds the row has this flag.
DEVICE int flags_in_area(const Grid& grid, const u8* flags, i64 row, i64 area) {
  const u8* bytes = flags + row * grid.flag_bytes;
  const i64 first = area * grid.threshold_count;
  const i64 last = first + grid.threshold_count - 1;
  int count = 0;
  for (i64 byte = first >> 3; byte <= last >> 3; ++byte) count += count_bits(bytes[byte]);
  // The first and the last byte may also hold criteria of the neighbouring ranges, which are taken off again.
  count -= count_bits(bytes[first >> 3] & ((1 << (first & 7)) - 1));
  return count - count_bits(bytes[last >> 3] >> 1 >> (last & 7));
}
