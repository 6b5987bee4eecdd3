// Precision and recall from the hits alone, since precision peaks only at true positives: count per chunk, scan, fill.
#include "common/chunks.cuh"
#include "common/grid.cuh"
#include "stages/hits.cuh"

// Each chunk has, per cap and criterion, its true positives and the correction that its hits make to `ahead`.
// Corrections may be negative; the unsigned sums wrap to the right value. One item per (chunk, cap).
KERNEL(count_hits, Hits hits, Chunks chunks, Grid grid, i64 caps,
       u32* __restrict__ counts) {  // [chunks, M, 2, criteria]
  const i64 criteria = grid.area_count * grid.threshold_count;
  FOR_EACH(item) {
    const Chunk chunk = chunk_at(chunks, item / caps);
    const i64 cap = item % caps;
    for (i64 word = 0; word < grid.words; ++word) {
      u32 true_positives[64] = {}, correction[64] = {};
      for (i64 hit = chunk.begin; hit < chunk.end; ++hit) {
        if (hits.first_cap[hit] > cap) continue;
        const u64 found = hits.found[hit * grid.words + word];
        for (u64 rest = found; rest; rest &= rest - 1) ++true_positives[lowest_bit(rest)];
        for (u64 rest = hits.flipped[hit * grid.words + word]; rest; rest &= rest - 1)
          correction[lowest_bit(rest)] += found >> lowest_bit(rest) & 1 ? 1 : -1;
      }
      for (i64 criterion = 64 * word; criterion < minimum(criteria, 64 * word + 64); ++criterion) {
        counts[item * 2 * criteria + criterion] = true_positives[criterion % 64];
        counts[item * 2 * criteria + criteria + criterion] = correction[criterion % 64];
      }
    }
  }
}

// One cap's curves: area range after area range, each [T, R, its categories that have gt_counts]. So a summary figure
// is the mean of consecutive values, and nothing is spent on a curve that is undefined.
struct CurveLayout {
  i64 categories;        // K
  i64 areas;             // A
  i64 thresholds;        // T
  i64 points;            // R
  const u32* gt_counts;  // [K, A] not ignored
  const i32* columns;    // [K, A] how many categories up to and including this one have gt_counts
  const i64* firsts;     // [A + 1] how many have in the earlier area ranges
};

// `row` is threshold * R + point.
DEVICE i64 place_of(const CurveLayout& layout, i64 area, i64 category, i64 row) {
  const i64 first = layout.firsts[area], width = layout.firsts[area + 1] - first;
  return first * layout.thresholds * layout.points + row * width + layout.columns[category * layout.areas + area] - 1;
}

struct Curves : CurveLayout {
  const f64* recall_points;  // [R] ascending
  f64* precision;            // zeroed
  OPTIONAL f64* scores;      // zeroed, or null
};

// Positive doubles order as their bits do.
DEVICE void offer_precision(f64* curve, i64 stride, i64 points_reached, f64 precision) {
  if (points_reached && precision > 0) atomic_max((u64*)&curve[(points_reached - 1) * stride], bits_of(precision));
}

// A true positive is the first to reach the recall points that lie above the last one's recall, and gives them its
// score. Its precision goes, as a maximum, to the highest point that it reaches. One item per (area, chunk).
KERNEL(trace_curves, Hits hits, Chunks chunks, Grid grid, i64 caps, i64 cap,
       const u32* __restrict__ before,  // [chunks, M, 2, criteria]
       i64 chunk_count, Curves curves) {
  const i64 criteria = grid.area_count * grid.threshold_count;
  FOR_EACH(item) {
    const i64 area = item / chunk_count, index = item % chunk_count;
    const Chunk chunk = chunk_at(chunks, index);
    const f64 gt_counts = curves.gt_counts[chunk.category * grid.area_count + area];
    if (chunk.begin >= chunk.end || gt_counts == 0) continue;
    const u32* start = before + (index * caps + cap) * 2 * criteria;
    const i64 first_criterion = area * grid.threshold_count, end_criterion = first_criterion + grid.threshold_count;
    const i64 origin = place_of(curves, area, chunk.category, 0),
              stride = curves.firsts[area + 1] - curves.firsts[area];
    const auto curve_of = [&](i64 criterion) {
      return origin + (criterion - first_criterion) * curves.points * stride;
    };
    // The criteria are taken 32 at a time, so that these arrays fit a GPU thread's default stack.
    for (i64 base = first_criterion, end; base < end_criterion; base = end) {
      const i64 word = base / 64, shift = base % 64;
      end = minimum(end_criterion, base + minimum<i64>(32, 64 - shift));
      u32 true_positives[32], correction[32], points_reached[32];
      f64 best[32];  // the highest precision since the last point was reached
      u64 own_criteria = (1ull << (end - base)) - 1;
      for (i64 criterion = base; criterion < end; ++criterion) {
        const f64 recall = start[criterion] / gt_counts;
        best[criterion - base] = 0;
        true_positives[criterion - base] = start[criterion];
        correction[criterion - base] = start[criteria + criterion];
        points_reached[criterion - base] =
            partition_point(0, curves.points, [&](i64 r) { return curves.recall_points[r] <= recall; });
      }
      for (i64 hit = chunk.begin; hit < chunk.end; ++hit) {
        if (hits.first_cap[hit] > cap) continue;
        const u64 found = hits.found[hit * grid.words + word] >> shift & own_criteria;
        for (u64 rest = found; rest; rest &= rest - 1) {
          const int bit = lowest_bit(rest);
          const i64 criterion = base + bit;
          const u32 counted = hits.ahead[(cap * hits.count + hit) * grid.area_count + area] + correction[bit] + 1;
          const f64 count = ++true_positives[bit], recall = count / gt_counts;
          u32& point = points_reached[bit];
          for (; point < curves.points && curves.recall_points[point] <= recall; ++point) {
            offer_precision(curves.precision + curve_of(criterion), stride, point, best[bit]);
            best[bit] = 0;
            if (curves.scores) curves.scores[curve_of(criterion) + point * stride] = hits.score[hit];
          }
          best[bit] = maximum(best[bit], count / ((f64)counted + EPSILON));
        }
        for (u64 rest = hits.flipped[hit * grid.words + word] >> shift & own_criteria; rest; rest &= rest - 1)
          correction[lowest_bit(rest)] += found >> lowest_bit(rest) & 1 ? 1 : -1;
      }
      for (; own_criteria; own_criteria &= own_criteria - 1) {
        const int bit = lowest_bit(own_criteria);
        offer_precision(curves.precision + curve_of(base + bit), stride, points_reached[bit], best[bit]);
      }
    }
  }
}

// Takes the suffix maximum. One item per (criterion, category).
KERNEL(finish_curves, const f64* __restrict__ top_score, Curves curves) {
  FOR_EACH(item) {
    const i64 criterion = item / curves.categories, category = item % curves.categories,
              area = criterion / curves.thresholds;
    if (!curves.gt_counts[category * curves.areas + area]) continue;
    const i64 origin = place_of(curves, area, category, criterion % curves.thresholds * curves.points);
    const i64 stride = curves.firsts[area + 1] - curves.firsts[area];
    f64 best = 0;
    for (i64 point = curves.points; point--;)
      best = curves.precision[origin + point * stride] = maximum(best, curves.precision[origin + point * stride]);
    for (i64 point = 0; curves.scores && point < curves.points && curves.recall_points[point] <= 0; ++point)
      curves.scores[origin + point * stride] = top_score[category];
  }
}

// Writes one cap of the reference's array. One item per (threshold, point).
KERNEL(spread_curves, CurveLayout layout, const f64* __restrict__ traced, i64 caps, i64 cap,
       f64* __restrict__ spread) {  // [T, R, K, A, M]
  FOR_EACH(row) {
    f64* out = spread + row * layout.categories * layout.areas * caps + cap;
    for (i64 category = 0; category < layout.categories; ++category)
      for (i64 area = 0; area < layout.areas; ++area, out += caps)
        *out = layout.gt_counts[category * layout.areas + area] ? traced[place_of(layout, area, category, row)] : -1;
  }
}
