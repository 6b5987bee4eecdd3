// A hit is a detection that matched at some criterion. Precision peaks only at hits, so they are all that curves need.
//
// Any other detection is a false positive at every threshold of the area ranges that hold its area. So it is enough to
// know how many of those rank ahead of each hit, in each scope. A scope is an area range under a cap: a * M + m.
#pragma once
#include "common/planes.cuh"

// A tag's bits say whether the row is a hit, whether each of the M caps admits it, and whether each range holds it.
enum TagBit { HIT_BIT, FIRST_CAP_BIT };

// The stored detections by category and descending score.
struct RankedRows {
  Chunks chunks;
  Planes tags;
  i64 caps;    // M
  i64 scopes;  // A * M
};

DEVICE u64 plain_false_positives(const RankedRows& rows, i64 block, i64 area, i64 cap) {
  const u64 inside = plane_at(rows.tags, block, FIRST_CAP_BIT + rows.caps + area);
  return inside & plane_at(rows.tags, block, FIRST_CAP_BIT + cap) & ~plane_at(rows.tags, block, HIT_BIT);
}

// The hits are in the same order. Their planes are their tags, then for each criterion whether they are true positives,
// and then whether they are counted at all, as true or as false.
struct Hits {
  Chunks chunks;
  Planes planes;
  i64 first_found_plane;
  i64 first_counted_plane;
  i64 caps;        // M
  i64 thresholds;  // T
  f64* score;      // [H]
  f64* top_score;  // [K] the score of each category's best detection, hit or not, or 0
};

// There is a curve for each threshold, category and column. For a summary the columns are the scopes. With `weight`,
// they are weightings of one scope, such as the bootstrap's draws: a detection counts as often as its group's weight.
struct CurveSet {
  i64 count;                       // B; with `weight` a multiple of VECTOR
  const u32* gt_counts;            // [K, A], or [K, B] with `weight`
  OPTIONAL const u32* ahead;       // [H, B] as in `HitList`; only precision needs it
  OPTIONAL const u32* weight;      // [groups, B]
  OPTIONAL const i32* group;       // [H]
  OPTIONAL const u32* ahead_base;  // [K, B] with `weight`, to be subtracted from `ahead`
  i64 scope;                       // read only with `weight`
};

DEVICE i64 gt_count_entry(const Hits& hits, const CurveSet& columns, i64 category, i64 column) {
  const i64 entry = category * columns.count + column;
  return columns.weight ? entry : entry / hits.caps;
}

DEVICE u32 gt_count(const Hits& hits, const CurveSet& columns, i64 category, i64 column) {
  return columns.gt_counts[gt_count_entry(hits, columns, category, column)];
}

// Calls `visit(block, found, counted)` with the chunk's true positives, and those that count at all, in one curve.
template <typename Visit>
DEVICE void each_outcome(const Hits& hits, const CurveSet& columns, const Chunk& chunk, i64 threshold, i64 column,
                         Visit visit) {
  const u32 scope = columns.weight ? columns.scope : column;
  const i64 criterion = scope / (u32)hits.caps * hits.thresholds + threshold;
  const i64 cap_plane = FIRST_CAP_BIT + scope % (u32)hits.caps;
  each_block(chunk, [&](i64 block, u64 own) {
    own &= plane_at(hits.planes, block, cap_plane);
    visit(block, own & plane_at(hits.planes, block, hits.first_found_plane + criterion),
          own & plane_at(hits.planes, block, hits.first_counted_plane + criterion));
  });
}

// Returns the position of a chunk's true positives in `before`. Its counted hits are `curves` further on.
DEVICE i64 counter_of(const Hits& hits, const CurveSet& columns, i64 chunk, i64 threshold, i64 column) {
  return (2 * chunk * hits.thresholds + threshold) * columns.count + column;
}
