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

// Runs of a list whose members each belong to a group. They ascend, and do not overlap.
struct GroupRuns {
  const i64* begin;
  const i64* end;
  const i32* group;
};

// A run may be most of the list, so the list is cut at the multiples of `length`. `sum_weights` takes each run up to
// its first cut, and `add_later_weights` the piece that follows each cut.
struct WeightSums {
  i64 length;  // a power of two
  i64 weightings;
  const u32* weight;  // [groups, B]
  u32* sums;          // [runs, B]
};

// Gives `store` the sums of eight weightings, from `first` on, over a run's piece that begins at `begin`.
template <typename Store>
DEVICE void sum_piece(const GroupRuns& runs, const WeightSums& of, i64 run, i64 begin, i64 first, Store store) {
  const i64 end = minimum(runs.end[run], (begin | (of.length - 1)) + 1);
  u32 sum[WEIGHTINGS_PER_SUM] = {};
#pragma unroll 4
  for (i64 at = begin; at < end; ++at) {
    const u32* own = of.weight + runs.group[at] * of.weightings + first;
    for (int b = 0; b < WEIGHTINGS_PER_SUM; ++b) sum[b] += own[b];
  }
  u32* sums = of.sums + run * of.weightings + first;
  for (int b = 0; b < WEIGHTINGS_PER_SUM; ++b) store(sums + b, sum[b]);
}

// One item per (run, eight weightings).
KERNEL(sum_weights, GroupRuns runs, WeightSums of) {
  FOR_EACH(item) {
    const i64 run = item * WEIGHTINGS_PER_SUM / of.weightings;
    const i64 first = item * WEIGHTINGS_PER_SUM - run * of.weightings;
    sum_piece(runs, of, run, runs.begin[run], first, [](u32* total, u32 sum) { *total = sum; });
  }
}

// One item per (cut, eight weightings).
KERNEL(add_later_weights, GroupRuns runs, i64 run_count, WeightSums of) {
  FOR_EACH(item) {
    const i64 cut = item * WEIGHTINGS_PER_SUM / of.weightings;
    const i64 first = item * WEIGHTINGS_PER_SUM - cut * of.weightings;
    const i64 begin = (cut + 1) * of.length;
    const i64 run = partition_point(0, run_count, [&](i64 other) { return runs.end[other] <= begin; });
    if (run < run_count && runs.begin[run] < begin)
      sum_piece(runs, of, run, begin, first, [](u32* total, u32 sum) { atomic_add(total, sum); });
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
