// Sweeps a score threshold over the true and false positives of one criterion, for calibration and operating points.
#include "common/outcomes.cuh"

// A sample is a detection that is a true or a false positive.
KERNEL(flag_samples, Judged rows, Grid grid, i64 criterion,
       u8* __restrict__ is_sample,  // [N]
       u8* __restrict__ is_tp) {    // [N]
  FOR_EACH(row) {
    const u8 outcome = outcome_of(rows, grid, row, criterion);
    is_sample[row] = outcome == TRUE_POSITIVE || outcome == FALSE_POSITIVE;
    is_tp[row] = outcome == TRUE_POSITIVE;
  }
}

// Samples by segment and descending score. A cut is the position at which those that reach a threshold end.
struct Sweep {
  i64 segments;
  const i32* starts;     // [segments + 1]
  const f64* score;      // [S]
  const i64* tp_before;  // [S + 1]
};

// One item per segment and threshold.
KERNEL(find_cuts, Sweep sweep,
       const f64* __restrict__ thresholds,  // [count]
       i64 count,
       i32* __restrict__ cuts) {  // [segments, count]
  FOR_EACH(item) {
    const i64 segment = item / count;
    const f64 threshold = thresholds[item % count];
    cuts[item] = partition_point(sweep.starts[segment], sweep.starts[segment + 1],
                                 [&](i64 sample) { return sweep.score[sample] >= threshold; });
  }
}

// Writes scores from 0 to 1 as two digits in base 2^31. Integers add up alike in any order, and so on either device.
KERNEL(split_scores, const f64* __restrict__ score, u32* __restrict__ high, u32* __restrict__ low) {  // [S]
  FOR_EACH(sample) {
    const f64 scaled = score[sample] * 2147483648.0;
    high[sample] = (u32)scaled;
    low[sample] = (u32)((scaled - high[sample]) * 2147483648.0);
  }
}

// Calls `visit(segment, bits of F1)` if a threshold can cut after this sample, and that cut might be the best.
template <typename Visit>
DEVICE void visit_cut(const Sweep& sweep, const i64* gt_counts, i64 sample, Visit visit) {
  const i64 cut = sample + 1;
  const bool tied = sample > 0 && sweep.score[sample - 1] == sweep.score[sample];
  if (!tied && sweep.tp_before[cut] == sweep.tp_before[sample]) return;  // One more false positive cannot raise F1.
  const i64 segment = partition_point(1, sweep.segments, [&](i64 each) { return sweep.starts[each] <= sample; }) - 1;
  const i64 begin = sweep.starts[segment];
  const i64 tp = sweep.tp_before[cut] - sweep.tp_before[begin];
  if (tp && (cut == sweep.starts[segment + 1] || sweep.score[cut] != sweep.score[sample]))
    visit(segment, bits_of((f64)(2 * tp) / (f64)(cut - begin + gt_counts[segment])));
}

// Positive doubles order as their bits do, so an integer maximum finds the greatest F1.
KERNEL(find_best_f1, Sweep sweep,
       const i64* __restrict__ gt_counts,  // [segments]
       u64* __restrict__ best) {           // [segments] zeroed
  FOR_EACH(sample) {
    visit_cut(sweep, gt_counts, sample, [&](i64 segment, u64 f1) {
      if (f1 > atomic_load(&best[segment])) atomic_max(&best[segment], f1);
    });
  }
}

// Of the cuts with the greatest F1, that of the highest threshold wins.
KERNEL(find_best_cut, Sweep sweep, const i64* __restrict__ gt_counts, const u64* __restrict__ best,
       u64* __restrict__ cuts) {  // [segments] all ones
  FOR_EACH(sample) {
    visit_cut(sweep, gt_counts, sample, [&](i64 segment, u64 f1) {
      if (f1 == best[segment]) atomic_min(&cuts[segment], (u64)sample + 1);
    });
  }
}
