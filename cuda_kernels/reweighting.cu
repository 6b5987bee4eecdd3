// The curves of one area range and cap under many weightings at once: the bootstrap's draws, or TIDE's fixes.
//
// Each detection belongs to a group, and counts as often as its group's weight says. The weighting is the innermost
// axis of every array, so neighbouring GPU threads take the same branches and read neighbouring words.
#include "outcomes.cuh"

// The number of weightings is a multiple of this.
enum Reweighting { WEIGHTINGS_PER_ITEM = 8 };

// Splits the scored rows into hits, which matched at some threshold, and those that are false positives at all.
KERNEL(flag_hits, Judged rows, Grid grid, i64 area, u8* __restrict__ is_hit, u8* __restrict__ is_false) {
  FOR_EACH(row) {
    const bool scored = is_scored(rows, row), hit = flags_in_area(grid, rows.matched, row, area);
    is_hit[row] = scored & hit;
    is_false[row] = scored & !hit & size_in_lane(grid, rows.size[row], area * grid.thresholds);
  }
}

KERNEL(flag_regular_objects, const i32* __restrict__ order, const u16* __restrict__ size, Grid grid, i64 area,
       u8* __restrict__ regular) {
  FOR_EACH(at) regular[at] = size_in_lane(grid, size[order[at]], area * grid.thresholds);
}

// The false positives between each hit and the one before it in its category. One item per hit.
KERNEL(find_gaps, const i32* __restrict__ hit_place,   // [H] in the ranking
       const i32* __restrict__ starts, i64 categories,  // [K + 1] likewise
       const i64* __restrict__ false_before,            // [N + 1]
       i64* __restrict__ begin, i64* __restrict__ end) {
  FOR_EACH(hit) {
    const i64 category = first_not(1, categories, [&](i64 k) { return starts[k] <= hit_place[hit]; }) - 1;
    begin[hit] = false_before[larger(starts[category], hit ? hit_place[hit - 1] : 0)];
    end[hit] = false_before[hit_place[hit]];
  }
}

// Runs of a list whose members each belong to a group.
struct GroupRuns {
  const i64* begin;
  const i64* end;
  const i32* group;
};

// One item per (run, eight weightings).
KERNEL(sum_weights, GroupRuns runs, const u32* __restrict__ weight, i64 weightings,  // [groups, B]
       u32* __restrict__ sums) {                                                     // [runs, B]
  FOR_EACH(item) {
    const i64 run = item * WEIGHTINGS_PER_ITEM / weightings, first = item * WEIGHTINGS_PER_ITEM - run * weightings;
    u32 sum[WEIGHTINGS_PER_ITEM] = {};
#pragma unroll 4
    for (i64 at = runs.begin[run]; at < runs.end[run]; ++at) {
      const u32* own = weight + runs.group[at] * weightings + first;
      for (int b = 0; b < WEIGHTINGS_PER_ITEM; ++b) sum[b] += own[b];
    }
    for (int b = 0; b < WEIGHTINGS_PER_ITEM; ++b) sums[item * WEIGHTINGS_PER_ITEM + b] = sum[b];
  }
}

struct Lineup {
  i64 categories;     // K
  i64 thresholds;     // T
  i64 hits;           // H
  const i64* starts;  // [K + 1] each category's first hit
  const i32* group;   // [H]
  const u8* outcome;  // [T, H]
};

struct RecallPoints {
  i64 count;          // R; 0 if only recall is wanted
  const f64* value;   // [R] ascending
  const f64* needed;  // [R] the recall below which the point's precision is 0
};

// Of a true positive's copies the last has both the highest recall and the highest precision, so it stands for all.
// Curves without objects are not written. One item per (category, threshold, weighting).
KERNEL(trace_reweighted, Lineup lineup, const u32* __restrict__ weight, i64 weightings,
       const u32* __restrict__ objects,  // [K, B]
       const u32* __restrict__ gaps,     // [H, B] the weight of the false positives just before each hit
       RecallPoints points,
       f64* __restrict__ precision,  // [T, R, K, B]
       f64* __restrict__ recall) {   // [T, K, B]
  const i64 stride = lineup.categories * weightings;
  FOR_EACH(item) {
    const i64 b = item % weightings, threshold = item / weightings % lineup.thresholds;
    const i64 category = item / weightings / lineup.thresholds, column = category * weightings + b;
    const f64 total = objects[column];
    if (total == 0) continue;
    const u8* outcome = lineup.outcome + threshold * lineup.hits;
    f64* curve = precision + (points.count ? threshold * points.count * stride + column : 0);
    u32 found = 0, counted = 0;
    i64 reached = 0;
    while (reached < points.count && points.value[reached] <= 0) curve[reached++ * stride] = 0;
    f64 best = 0;  // since the highest point so far was reached
    for (i64 hit = lineup.starts[category], end = lineup.starts[category + 1]; hit < end; ++hit) {
      const u32 copies = weight[lineup.group[hit] * weightings + b];
      found += outcome[hit] == TRUE_POSITIVE ? copies : 0;
      if (!points.count) continue;
      counted += gaps[hit * weightings + b] + (outcome[hit] == NOT_COUNTED ? 0 : copies);
      if (outcome[hit] != TRUE_POSITIVE) continue;
      for (const f64 now = found / total; reached < points.count && points.value[reached] <= now; ++reached, best = 0)
        if (reached) curve[(reached - 1) * stride] = best;
      best = larger(best, found / ((f64)counted + EPSILON));
    }
    const f64 last = recall[threshold * stride + column] = found / total;
    for (i64 point = points.count; point--;) {
      if (point < reached - 1) best = larger(best, curve[point * stride]);
      curve[point * stride] = last >= points.needed[point] ? best : 0;
    }
  }
}

// Each category's mean, or NaN without objects. One item per (category, weighting).
KERNEL(mean_per_category, const f64* __restrict__ values, i64 rows, i64 columns,  // [rows, K * B]
       const u32* __restrict__ objects, f64* __restrict__ means) {                // [K * B]
  FOR_EACH(column) {
    f64 sum = 0;
    for (i64 row = objects[column] ? 0 : rows; row < rows; ++row) sum += values[row * columns + column];
    means[column] = objects[column] ? sum / rows : from_bits(0x7ff8ull << 48);
  }
}
