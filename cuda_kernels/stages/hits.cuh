// A hit is a detection that matched at some criterion. Precision peaks only at hits, so they are all that curves need.
//
// Any other detection is a false positive at every threshold of the area ranges that hold its area. So it is enough to
// know how many of those rank ahead of each hit, in each scope. A scope is an area range under a cap: a * M + m.
#pragma once
#include "common/planes.cuh"

// A tag's bits say whether the row is a hit, whether each of the M caps admits it, and whether each range holds it.
enum TagBit { HIT_BIT, FIRST_CAP_BIT };

// These are the stored detections by category and descending score.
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
