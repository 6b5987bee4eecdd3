// What the curves need under many weightings at once: the bootstrap's draws, or TIDE's fixes.
//
// Each detection belongs to a group, and counts as often as its group's weight says. The weighting is the innermost
// axis of every array, so neighbouring GPU threads take the same branches and read neighbouring words.
#include "common/outcomes.cuh"
#include "instances/hits.cuh"

// The number of weightings is a multiple of this.
enum Reweighting { WEIGHTINGS_PER_SUM = 8 };
static_assert(WEIGHTINGS_PER_SUM % VECTOR == 0);

KERNEL(flag_plain_false_positives, RankedRows rows, i64 area, i64 cap, u8* __restrict__ flags) {
  FOR_EACH(position) flags[position] = plain_false_positives(rows, position >> 6, area, cap) >> (position & 63) & 1;
}

KERNEL(flag_regular_gts, const i32* __restrict__ order, const u16* __restrict__ size, Grid grid, i64 area,
       u8* __restrict__ regular) {
  FOR_EACH(at) regular[at] = size_counts_at(grid, size[order[at]], area * grid.threshold_count);
}

// Finds the false positives between each hit and the one before it in its category. One item per hit.
KERNEL(find_gaps, const i32* __restrict__ hit_position,  // [H] in the ranking
       const i32* __restrict__ starts, i64 categories,   // [K + 1] likewise
       const i64* __restrict__ false_before,             // [N + 1]
       i64* __restrict__ begin, i64* __restrict__ end) {
  FOR_EACH(hit) {
    const i64 category = partition_point(1, categories, [&](i64 k) { return starts[k] <= hit_position[hit]; }) - 1;
    begin[hit] = false_before[maximum(starts[category], hit ? hit_position[hit - 1] : 0)];
    end[hit] = false_before[hit_position[hit]];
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
    const i64 run = item * WEIGHTINGS_PER_SUM / weightings;
    const i64 first = item * WEIGHTINGS_PER_SUM - run * weightings;
    u32 sum[WEIGHTINGS_PER_SUM] = {};
#pragma unroll 4
    for (i64 at = runs.begin[run]; at < runs.end[run]; ++at) {
      const u32* own = weight + runs.group[at] * weightings + first;
      for (int b = 0; b < WEIGHTINGS_PER_SUM; ++b) sum[b] += own[b];
    }
    for (int b = 0; b < WEIGHTINGS_PER_SUM; ++b) sums[item * WEIGHTINGS_PER_SUM + b] = sum[b];
  }
}

// NaN for a category without GTs. One item per (category, weighting).
KERNEL(mean_per_category, const f64* __restrict__ precision, i64 rows, i64 columns,  // [rows, K * B]
       f64* __restrict__ means) {                                                    // [K * B]
  FOR_EACH(column) {
    f64 sum = 0;
    for (i64 row = 0; row < rows; ++row) sum += precision[row * columns + column];
    means[column] = sum >= 0 ? sum / rows : not_a_number();
  }
}
