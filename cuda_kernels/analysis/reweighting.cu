// The curves of one area range and cap under many weightings at once: the bootstrap's draws, or TIDE's fixes.
//
// Each detection belongs to a group, and counts as often as its group's weight says. The weighting is the innermost
// axis of every array, so neighbouring GPU threads take the same branches and read neighbouring words.
#include "common/outcomes.cuh"

// The number of weightings is a multiple of this.
enum Reweighting { WEIGHTINGS_PER_ITEM = 8 };

// Splits the scored rows into hits, which matched at some threshold, and those that are false positives at all.
KERNEL(flag_hits, Judged rows, Grid grid, i64 area, u8* __restrict__ is_hit, u8* __restrict__ is_false) {
  FOR_EACH(row) {
    const bool scored = is_scored(rows, row), hit = flags_in_area(grid, rows.matched, row, area);
    is_hit[row] = scored & hit;
    is_false[row] = scored & !hit & size_counts_at(grid, rows.size[row], area * grid.threshold_count);
  }
}

KERNEL(flag_regular_objects, const i32* __restrict__ order, const u16* __restrict__ size, Grid grid, i64 area,
       u8* __restrict__ regular) {
  FOR_EACH(at) regular[at] = size_counts_at(grid, size[order[at]], area * grid.threshold_count);
}

// The false positives between each hit and the one before it in its category. One item per hit.
KERNEL(find_gaps, const i32* __restrict__ hit_place,    // [H] in the ranking
       const i32* __restrict__ starts, i64 categories,  // [K + 1] likewise
       const i64* __restrict__ false_before,            // [N + 1]
       i64* __restrict__ begin, i64* __restrict__ end) {
  FOR_EACH(hit) {
    const i64 category = partition_point(1, categories, [&](i64 k) { return starts[k] <= hit_place[hit]; }) - 1;
    begin[hit] = false_before[maximum(starts[category], hit ? hit_place[hit - 1] : 0)];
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

struct Reweighted {
  i64 weightings;      // B
  const u32* weight;   // [groups, B]
  const u32* objects;  // [K, B]
  const u32* gaps;     // [H, B] the weight of the false positives just before each hit
  f64* precision;      // [T, R, K, B] meaningless without objects, as is recall
  f64* recall;         // [T, K, B]
};

// One category's curves at one threshold, under WIDTH weightings from `first` on. Of a true positive's copies the last
// has both the highest recall and the highest precision, so it stands for all.
template <int WIDTH>
DEVICE void trace_weightings(const Lineup& lineup, const RecallPoints& points, const Reweighted& r, i64 category,
                             i64 threshold, i64 first) {
  const i64 stride = lineup.categories * r.weightings, column = category * r.weightings + first;
  const u8* outcome = lineup.outcome + threshold * lineup.hits;
  f64* curve = r.precision + (points.count ? threshold * points.count * stride + column : 0);
  u32 found[WIDTH] = {}, counted[WIDTH] = {};
  i64 reached[WIDTH] = {};
  f64 total[WIDTH], next[WIDTH], best[WIDTH] = {};  // the next recall point, and the best precision since the last
  const auto advance = [&](int b, f64 recall) {
    for (; reached[b] < points.count && points.value[reached[b]] <= recall; ++reached[b], best[b] = 0)
      if (reached[b]) curve[(reached[b] - 1) * stride + b] = best[b];
    next[b] = reached[b] < points.count ? points.value[reached[b]] : 2;
  };
  for (int b = 0; b < WIDTH; ++b) total[b] = maximum(r.objects[column + b], 1u), advance(b, 0);

  for (i64 hit = lineup.starts[category], end = lineup.starts[category + 1]; hit < end; ++hit) {
    const u32* copies = r.weight + lineup.group[hit] * r.weightings + first;
    const u32 if_found = outcome[hit] == TRUE_POSITIVE ? ~0u : 0, if_counted = outcome[hit] == NOT_COUNTED ? 0 : ~0u;
    for (int b = 0; b < WIDTH; ++b) found[b] += copies[b] & if_found;
    if (!points.count) continue;
    const u32* gap = r.gaps + hit * r.weightings + first;
    for (int b = 0; b < WIDTH; ++b) counted[b] += gap[b] + (copies[b] & if_counted);
    if (!if_found) continue;
    f64 recall[WIDTH], precision[WIDTH];
    for (int b = 0; b < WIDTH; ++b) recall[b] = found[b] / total[b], precision[b] = found[b] / (counted[b] + EPSILON);
    for (int b = 0; b < WIDTH; ++b)
      if (recall[b] >= next[b]) advance(b, recall[b]);
    for (int b = 0; b < WIDTH; ++b) best[b] = maximum(best[b], precision[b]);
  }

  f64 last[WIDTH];
  for (int b = 0; b < WIDTH; ++b) last[b] = r.recall[threshold * stride + column + b] = found[b] / total[b];
  for (i64 point = points.count; point--;) {
    for (int b = 0; b < WIDTH; ++b) {
      if (point < reached[b] - 1) best[b] = maximum(best[b], curve[point * stride + b]);
      curve[point * stride + b] = last[b] >= points.needed[point] ? best[b] : 0;
    }
  }
}

// One item per (category, threshold, `width` weightings). A GPU takes one; the CPU takes eight, as vectors.
KERNEL(trace_reweighted, Lineup lineup, RecallPoints points, Reweighted r, i64 width) {
  FOR_EACH(item) {
    const i64 curve = item * width / r.weightings, first = item * width % r.weightings;
    const i64 category = curve / lineup.thresholds, threshold = curve % lineup.thresholds;
    if (width == 1)
      trace_weightings<1>(lineup, points, r, category, threshold, first);
    else
      trace_weightings<WEIGHTINGS_PER_ITEM>(lineup, points, r, category, threshold, first);
  }
}

// Each category's mean, or NaN without objects. One item per (category, weighting).
KERNEL(mean_per_category, const f64* __restrict__ values, i64 rows, i64 columns,  // [rows, K * B]
       const u32* __restrict__ objects, f64* __restrict__ means) {                // [K * B]
  FOR_EACH(column) {
    f64 sum = 0;
    for (i64 row = objects[column] ? 0 : rows; row < rows; ++row) sum += values[row * columns + column];
    means[column] = objects[column] ? sum / rows : not_a_number();
  }
}
