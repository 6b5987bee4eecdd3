// Ultralytics' area under a curve, and its precision and recall as functions of the score.
#include "common/outcomes.cuh"
#include "stages/hits.cuh"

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

// These are some of the ranked rows.
struct MarkedRows {
  const u64* words;   // [blocks] one bit per row
  const i64* before;  // [blocks + 1] the marks in earlier blocks
};

DEVICE i64 marks_before(const MarkedRows& marks, i64 position) {
  return marks.before[position >> 6] + count_bits(marks.words[position >> 6] & ((1ull << (position & 63)) - 1));
}

// Interpolates between the last counted detection that reaches a score and the first that does not. Above a class's
// best score, precision is 1 and recall 0. Both are 0 for a class without detections, and -1 for one without GTs.
// There is one item per (category, sample).
KERNEL(sample_by_score, const i32* __restrict__ order, const i32* __restrict__ starts, const f64* __restrict__ score,
       MarkedRows found, MarkedRows counted,
       const u32* __restrict__ gt_counts,  // [K, A]
       i64 area_count, i64 area, const f64* __restrict__ samples, i64 sample_count, f64* __restrict__ precision,
       f64* __restrict__ recall) {  // [K, samples]
  FOR_EACH(item) {
    const i64 category = item / sample_count;
    const f64 sample = samples[item % sample_count];
    const f64 gts = gt_counts[category * area_count + area];
    const i64 begin = starts[category];
    const i64 end = starts[category + 1];
    const i64 cut = partition_point(begin, end, [&](i64 position) { return score[order[position]] >= sample; });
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
