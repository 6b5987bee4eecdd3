// Ultralytics' area under a curve, and its precision and recall as functions of the score.
#include "common/groups.cuh"
#include "common/outcomes.cuh"
#include "instances/hits.cuh"

// There is one item per (threshold, curve). A curve without GTs is -1 throughout, and so is its area.
KERNEL(weigh_points, const f64* __restrict__ precision,  // [T, R, curves]
       const f64* __restrict__ weights,                  // [R]
       i64 points, i64 curves,
       f64* __restrict__ areas) {  // [T, curves]
  FOR_EACH(item) {
    const f64* curve = precision + item / curves * points * curves + item % curves;
    f64 area = 0;
    for (i64 point = 0; point < points; ++point) area += weights[point] * curve[point * curves];
    areas[item] = curve[0] < 0 ? -1 : area;
  }
}

// Marks the ranked rows that are true positives at one criterion under the largest cap, and those that count at all.
// There is one item per 64 rows, and each output has one entry per item.
KERNEL(mark_outcomes, const i32* __restrict__ order, i64 count, const u8* __restrict__ tags, i64 tag_bytes, i64 caps,
       Stored rows, OPTIONAL const u32* __restrict__ image_weight, Grid grid, i64 criterion, u64* __restrict__ found,
       u64* __restrict__ counted, u8* __restrict__ found_count, u8* __restrict__ counted_count) {
  const i64 area_bit = FIRST_CAP_BIT + caps + criterion / grid.threshold_count;
  FOR_EACH(block) {
    u64 matched = 0;
    u64 ignored = 0;
    u64 inside = 0;
    for (i64 bit = 0; bit < minimum<i64>(64, count - 64 * block); ++bit) {
      const i64 row = order[64 * block + bit];
      if (image_weight && !image_weight[rows.image[row]]) continue;
      const u8* tag = tags + row * tag_bytes;
      inside |= (u64)(tag[area_bit >> 3] >> (area_bit & 7) & 1) << bit;
      if (!(tag[0] >> HIT_BIT & 1)) continue;
      matched |= (u64)flag_at(grid, rows.matched, row, criterion) << bit;
      ignored |= (u64)flag_at(grid, rows.ignored, row, criterion) << bit;
    }
    found[block] = true_positives(matched, ignored);
    counted[block] = found[block] | false_positives(matched, inside);
    found_count[block] = count_bits(found[block]);
    counted_count[block] = count_bits(counted[block]);
  }
}

// A subset of the ranked rows.
struct MarkedRows {
  const u64* words;   // [blocks] one bit per row
  const i64* before;  // [blocks + 1] the marks in earlier blocks
};

DEVICE i64 marks_before(const MarkedRows& marks, i64 position) {
  return marks.before[position >> 6] + count_bits(marks.words[position >> 6] & ((1ull << (position & 63)) - 1));
}

// Precision and recall are sampled at even steps from 0 to 1, and F1 is smoothed over so many samples on each side.
enum ScoreSampling { SCORE_SAMPLES = 1000, SMOOTHED_SAMPLES = 50 };

struct PrecisionAndRecall {
  f64* precision;
  f64* recall;
};

// Interpolates between the last counted detection that reaches a score and the first that does not. Above a class's
// best score, precision is 1 and recall 0. Both are 0 for a class without detections, and -1 for one without GTs.
// There is one item per (category, sample).
KERNEL(sample_by_score, const i32* __restrict__ order, const i32* __restrict__ starts, const f64* __restrict__ score,
       MarkedRows found, MarkedRows counted,
       const u32* __restrict__ gt_counts,                      // [K, A]
       i64 area_count, i64 area, PrecisionAndRecall curves) {  // [K, SCORE_SAMPLES]
  f64* precision = curves.precision;
  f64* recall = curves.recall;
  i64 next_item = -1;
  i64 cut = 0;  // The rows of the category before this reach the sample.
  FOR_EACH(item) {
    const i64 category = item / SCORE_SAMPLES;
    const i64 step = item % SCORE_SAMPLES;
    const f64 sample = step == SCORE_SAMPLES - 1 ? 1 : step * (1.0 / (SCORE_SAMPLES - 1));  // as np.linspace
    const f64 gts = gt_counts[category * area_count + area];
    const i64 begin = starts[category];
    const i64 end = starts[category + 1];
    const auto reaches = [&](i64 position) { return score[order[position]] >= sample; };
    if (item != next_item || step == 0)
      cut = partition_point(begin, end, reaches);
    else if (cut > begin && !reaches(cut - 1))
      cut -= partition_point_near(0, cut - begin, [&](i64 back) { return !reaches(cut - 1 - back); });
    next_item = item + 1;
    const i64 counted_at_cut = marks_before(counted, cut);
    const f64 kept = counted_at_cut - marks_before(counted, begin);
    const bool has_next = marks_before(counted, end) > counted_at_cut;
    if (!gts || !kept) {
      precision[item] = gts ? has_next : -1;
      recall[item] = gts ? 0 : -1;
      continue;
    }
    const f64 true_kept = marks_before(found, cut) - marks_before(found, begin);
    precision[item] = true_kept / kept;
    recall[item] = true_kept / gts;
    if (!has_next) continue;
    const auto is_unchanged = [&](i64 position) { return marks_before(counted, position) == counted_at_cut; };
    const i64 next = partition_point_near(cut, end, [&](i64 position) { return is_unchanged(position + 1); });
    const i64 last =
        cut - 1 - partition_point_near(0, cut - begin, [&](i64 back) { return is_unchanged(cut - 1 - back); });
    const f64 true_with_next = true_kept + (found.words[next >> 6] >> (next & 63) & 1);
    const f64 above = score[order[last]];
    const f64 gap = above - score[order[next]];
    precision[item] += (true_with_next / (kept + 1) - precision[item]) / gap * (above - sample);
    recall[item] += (true_with_next / gts - recall[item]) / gap * (above - sample);
  }
}

// Takes the mean over the classes that have GTs. There is one item per sample, as in the next kernel.
KERNEL(average_f1, PrecisionAndRecall curves, i64 classes, f64* __restrict__ mean_f1) {
  FOR_EACH(sample) {
    f64 sum = 0;
    i64 count = 0;
    for (i64 category = 0; category < classes; ++category) {
      const f64 precision = curves.precision[category * SCORE_SAMPLES + sample];
      const f64 recall = curves.recall[category * SCORE_SAMPLES + sample];
      if (recall < 0) continue;
      sum += 2 * precision * recall / (precision + recall + 1e-16);
      ++count;
    }
    mean_f1[sample] = sum / maximum<i64>(count, 1);
  }
}

// The first and the last sample stand for those beyond the ends.
KERNEL(smooth_f1, const f64* __restrict__ mean_f1, f64* __restrict__ smoothed) {
  FOR_EACH(sample) {
    f64 sum = 0;
    for (i64 other = sample - SMOOTHED_SAMPLES; other <= sample + SMOOTHED_SAMPLES; ++other)
      sum += mean_f1[minimum<i64>(maximum<i64>(other, 0), SCORE_SAMPLES - 1)];
    smoothed[sample] = sum;
  }
}

// All classes share the first sample at which the smoothed F1 is greatest. There is one item.
GROUP_KERNEL(take_at_best_f1, const f64* __restrict__ smoothed, PrecisionAndRecall curves, i64 classes,
             PrecisionAndRecall chosen) {  // [K]
  FOR_EACH_GROUP(item) {
    i32 best = lane();
    for (i32 sample = best; sample < SCORE_SAMPLES; sample += LANES)
      best = smoothed[sample] > smoothed[best] ? sample : best;
    best = group_reduce(best, [&](i32 a, i32 b) {
      return smoothed[a] == smoothed[b] ? minimum(a, b) : smoothed[a] > smoothed[b] ? a : b;
    });
    for (i64 category = lane(); category < classes; category += LANES) {
      chosen.precision[category] = curves.precision[category * SCORE_SAMPLES + best];
      chosen.recall[category] = curves.recall[category * SCORE_SAMPLES + best];
    }
  }
}
