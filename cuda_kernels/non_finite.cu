// Turns each detection that has a number which is not finite into a false positive.
#include "prelude.cuh"

// This is the lowest float32, so that it ranks last without widening the sort's keys.
const f64 LAST_SCORE = -3.4028234663852886e38;

KERNEL(flag_non_finite, const i32* __restrict__ image, const f64* __restrict__ values,  // [N, width]
       i64 width, u8* __restrict__ flags) {                                             // [N] zeroed at first
  FOR_EACH(row) {
    for (i64 part = 0; part < width && image[row] >= 0; ++part) flags[row] |= !is_finite(values[row * width + part]);
  }
}

// Overwrites the flagged rows of a column whose values are 64 bits wide.
KERNEL(blank_flagged, const u8* __restrict__ flags, void* values, i64 width, f64 blank) {
  FOR_EACH(row) {
    for (i64 part = 0; part < width && flags[row]; ++part) ((f64*)values)[row * width + part] = blank;
  }
}

// A false positive counts only in the area ranges that hold its area, so one without a usable area gets 0.
KERNEL(demote_flagged, const u8* __restrict__ flags, f64* __restrict__ score, f64* __restrict__ area) {
  FOR_EACH(row) {
    if (!flags[row]) continue;
    if (!is_finite(score[row])) score[row] = LAST_SCORE;
    if (!is_finite(area[row]) || area[row] < 0) area[row] = 0;
  }
}
