// Sweeping a score threshold over the true and false positives of one lane, for calibration and operating points.
#include "common/outcomes.cuh"

KERNEL(flag_samples, Judged rows, Grid grid, i64 lane, u8* __restrict__ counted, u8* __restrict__ found) {
  FOR_EACH(row) {
    const u8 outcome = outcome_of(rows, grid, row, lane);
    counted[row] = outcome == TRUE_POSITIVE || outcome == FALSE_POSITIVE;
    found[row] = outcome == TRUE_POSITIVE;
  }
}

// Samples by segment and descending score.
struct Sweep {
  i64 segments;
  const i32* starts;        // [segments + 1]
  const f64* score;         // [S]
  const i64* found_before;  // [S + 1]
};

// Where the samples that reach a threshold end. One item per (segment, threshold).
KERNEL(find_cuts, Sweep sweep, const f64* __restrict__ thresholds, i64 count, i32* __restrict__ cuts) {
  FOR_EACH(item) {
    const i64 segment = item / count;
    const f64 threshold = thresholds[item % count];
    cuts[item] = partition_point(sweep.starts[segment], sweep.starts[segment + 1],
                                 [&](i64 at) { return sweep.score[at] >= threshold; });
  }
}

// Scores from 0 to 1 as two digits in base 2^31. Integers add up alike in any order, and so on either device.
KERNEL(split_scores, const f64* __restrict__ score, u32* __restrict__ high, u32* __restrict__ low) {
  FOR_EACH(at) {
    const f64 scaled = score[at] * 2147483648.0;
    high[at] = (u32)scaled;
    low[at] = (u32)((scaled - high[at]) * 2147483648.0);
  }
}

// Calls `visit(segment, bits of F1)` if a threshold can cut after this sample, and that cut might be the best.
template <typename Visit>
DEVICE void visit_cut(const Sweep& sweep, const i64* objects, i64 at, Visit visit) {
  const bool tied = at > 0 && sweep.score[at - 1] == sweep.score[at];
  if (!tied && sweep.found_before[at + 1] == sweep.found_before[at]) return;  // it adds a false positive and no more
  const i64 segment = partition_point(1, sweep.segments, [&](i64 s) { return sweep.starts[s] <= at; }) - 1;
  const i64 begin = sweep.starts[segment], found = sweep.found_before[at + 1] - sweep.found_before[begin];
  if (found && (at + 1 == sweep.starts[segment + 1] || sweep.score[at + 1] != sweep.score[at]))
    visit(segment, bits_of((f64)(2 * found) / (f64)(at + 1 - begin + objects[segment])));
}

// Positive doubles order as their bits do. One item per sample.
KERNEL(find_best_f1, Sweep sweep, const i64* __restrict__ objects, u64* __restrict__ best) {  // [segments] zeroed
  FOR_EACH(at) {
    visit_cut(sweep, objects, at, [&](i64 segment, u64 f1) {
      if (f1 > atomic_load(&best[segment])) atomic_max(&best[segment], f1);
    });
  }
}

// The highest threshold wins a tie. One item per sample.
KERNEL(find_best_cut, Sweep sweep, const i64* __restrict__ objects, const u64* __restrict__ best,
       u64* __restrict__ cut) {  // [segments] all ones
  FOR_EACH(at) {
    visit_cut(sweep, objects, at, [&](i64 segment, u64 f1) {
      if (f1 == best[segment]) atomic_min(&cut[segment], (u64)at + 1);
    });
  }
}
