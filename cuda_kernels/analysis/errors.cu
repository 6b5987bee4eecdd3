// Error analysis from the stored diagnoses: the rows that TIDE's fixes reweight, and the confusion matrix.
#include "common/outcomes.cuh"
#include "stages/error_types.cuh"

// A row's kind is its error type if it is a false positive, and NO_ERROR if a true one. The others are these plus the
// error type: a detection that is ignored, and the true positive that a fixable error would become.
enum ErrorKind { IGNORED_KINDS = 6, FIXED_KINDS = 12, ERROR_KINDS = 15 };

KERNEL(flag_fixable, Judged rows, const u8* __restrict__ diagnosis, const i32* __restrict__ blamed_category,
       u8* __restrict__ fixable) {
  FOR_EACH(row) {
    fixable[row] = diagnosis[row] & FIXABLE && is_scored(rows, row) && blamed_category[row] < rows.categories;
  }
}

struct ErrorRows {
  i32* category;  // -1 for a row that is not scored
  f64* score;
  i32* image;
  i32* kind;
  u8* is_hit;
  u8* is_false;
};

// The stored rows, and after them a fixed copy of each fixable one. One item for each.
KERNEL(list_error_rows, Judged rows, Grid grid, i64 lane, const u8* __restrict__ diagnosis,
       const i32* __restrict__ blamed_category, i64 stored, const i32* __restrict__ fixable, ErrorRows out) {
  FOR_EACH(at) {
    const bool fixed = at >= stored;
    const i64 row = fixed ? fixable[at - stored] : at;
    const int outcome = fixed ? (u8)TRUE_POSITIVE : outcome_of(rows, grid, row, lane);
    const int type = diagnosis[row] & ERROR_TYPE_BITS;
    out.category[at] = outcome == UNSCORED ? -1 : fixed ? blamed_category[row] : rows.category[row];
    out.score[at] = rows.score[row];
    out.image[at] = rows.image[row];
    out.kind[at] = type + (fixed ? FIXED_KINDS : outcome == NOT_COUNTED ? IGNORED_KINDS : 0);
    out.is_hit[at] = outcome == TRUE_POSITIVE;
    out.is_false[at] = outcome == FALSE_POSITIVE;
  }
}

// `kind` is in the order of the ranking. One item per (category, part of its rows).
KERNEL(count_error_kinds, const i32* __restrict__ kind, const i32* __restrict__ starts, i64 parts,
       u32* __restrict__ counts) {  // [K, ERROR_KINDS] zeroed
  FOR_EACH(item) {
    const i64 category = item / parts, part = item % parts;
    const i64 first = starts[category], rows = starts[category + 1] - first;
    u32 own[ERROR_KINDS] = {};
    for (i64 at = first + rows * part / parts, end = first + rows * (part + 1) / parts; at < end; ++at) ++own[kind[at]];
    for (int k = 0; k < ERROR_KINDS; ++k)
      if (own[k]) atomic_add(&counts[category * ERROR_KINDS + k], own[k]);
  }
}

// The last row is for detections without an object. Those come in runs of one class, which are added at once.
KERNEL(count_confusions, Judged rows, Grid grid, i64 lane, const u8* __restrict__ diagnosis,
       const i32* __restrict__ paired_category, u32* __restrict__ counts) {  // [K + 1, K + 1] zeroed
  i64 current = 0;
  u32 run = 0;
  FOR_EACH(row) {
    const bool paired = diagnosis[row] & PAIRED;
    if (!is_scored(rows, row) || diagnosis[row] & ABSORBED) continue;
    if (!paired && !size_counts_at(grid, rows.size[row], lane)) continue;
    const i64 entry = (paired ? paired_category[row] : rows.categories) * (rows.categories + 1) + rows.category[row];
    if (entry != current && run) atomic_add(&counts[current], run), run = 0;
    current = entry, ++run;
  }
  if (run) atomic_add(&counts[current], run);
}
