// Precision and recall from the hits alone, since precision peaks only at true positives: count per chunk, scan, fill.
#include "chunks.cuh"
#include "grid.cuh"
#include "hits.cuh"

// Each chunk has, per cap and lane, its true positives and the correction that its hits make to `ahead`.
// Corrections may be negative; the unsigned sums wrap to the right value. One item per (chunk, cap).
KERNEL(count_hits, Hits hits, Chunks chunks, Grid grid, i64 caps, u32* __restrict__ counts) {  // [chunks, M, 2, lanes]
  const i64 lanes = grid.areas * grid.thresholds;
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
      for (i64 lane = 64 * word; lane < smaller(lanes, 64 * word + 64); ++lane) {
        counts[item * 2 * lanes + lane] = true_positives[lane % 64];
        counts[item * 2 * lanes + lanes + lane] = correction[lane % 64];
      }
    }
  }
}

// One cap's curves: area range after area range, each [T, R, its categories that have objects]. So a summary figure is
// the mean of consecutive values, and nothing is spent on a curve that is undefined.
struct CurveLayout {
  i64 categories;      // K
  i64 areas;           // A
  i64 thresholds;      // T
  i64 points;          // R
  const u32* objects;  // [K, A] not ignored
  const i32* columns;  // [K, A] how many categories up to and including this one have objects
  const i64* firsts;   // [A + 1] how many have in the earlier area ranges
};

// `row` is threshold * R + point.
DEVICE i64 place_of(const CurveLayout& layout, i64 area, i64 category, i64 row) {
  const i64 first = layout.firsts[area], width = layout.firsts[area + 1] - first;
  return first * layout.thresholds * layout.points + row * width + layout.columns[category * layout.areas + area] - 1;
}

struct Curves : CurveLayout {
  const f64* recall_points;  // [R] ascending
  f64* precision;            // zeroed
  f64* scores;               // zeroed, or null
};

// Positive doubles order as their bits do.
DEVICE void offer_precision(f64* curve, i64 stride, i64 points_reached, f64 precision) {
  if (points_reached && precision > 0) atomic_max((u64*)&curve[(points_reached - 1) * stride], bits_of(precision));
}

// A true positive is the first to reach the recall points that lie above the last one's recall, and gives them its
// score. Its precision goes, as a maximum, to the highest point that it reaches. One item per (area, chunk).
KERNEL(trace_curves, Hits hits, Chunks chunks, Grid grid, i64 caps, i64 cap,
       const u32* __restrict__ before,  // [chunks, M, 2, lanes]
       i64 chunk_count, Curves curves) {
  const i64 lanes = grid.areas * grid.thresholds;
  FOR_EACH(item) {
    const i64 area = item / chunk_count, index = item % chunk_count;
    const Chunk chunk = chunk_at(chunks, index);
    const f64 objects = curves.objects[chunk.category * grid.areas + area];
    if (chunk.begin >= chunk.end || objects == 0) continue;
    const u32* start = before + (index * caps + cap) * 2 * lanes;
    const i64 first_lane = area * grid.thresholds, end_lane = first_lane + grid.thresholds;
    const i64 origin = place_of(curves, area, chunk.category, 0), stride = curves.firsts[area + 1] - curves.firsts[area];
    const auto curve_of = [&](i64 lane) { return origin + (lane - first_lane) * curves.points * stride; };
    // The lanes are taken 32 at a time, so that these arrays fit a GPU thread's default stack.
    for (i64 base = first_lane, end; base < end_lane; base = end) {
      const i64 word = base / 64, shift = base % 64;
      end = smaller(end_lane, base + smaller<i64>(32, 64 - shift));
      u32 true_positives[32], correction[32], points_reached[32];
      f64 best[32];  // the highest precision since the last point was reached
      u64 own_lanes = (1ull << (end - base)) - 1;
      for (i64 lane = base; lane < end; ++lane) {
        const f64 recall = start[lane] / objects;
        best[lane - base] = 0;
        true_positives[lane - base] = start[lane];
        correction[lane - base] = start[lanes + lane];
        points_reached[lane - base] = first_not(0, curves.points, [&](i64 r) { return curves.recall_points[r] <= recall; });
      }
      for (i64 hit = chunk.begin; hit < chunk.end; ++hit) {
        if (hits.first_cap[hit] > cap) continue;
        const u64 found = hits.found[hit * grid.words + word] >> shift & own_lanes;
        for (u64 rest = found; rest; rest &= rest - 1) {
          const int bit = lowest_bit(rest);
          const i64 lane = base + bit;
          const u32 counted = hits.ahead[(cap * hits.count + hit) * grid.areas + area] + correction[bit] + 1;
          const f64 count = ++true_positives[bit], recall = count / objects;
          u32& point = points_reached[bit];
          for (; point < curves.points && curves.recall_points[point] <= recall; ++point) {
            offer_precision(curves.precision + curve_of(lane), stride, point, best[bit]);
            best[bit] = 0;
            if (curves.scores) curves.scores[curve_of(lane) + point * stride] = hits.score[hit];
          }
          best[bit] = larger(best[bit], count / ((f64)counted + EPSILON));
        }
        for (u64 rest = hits.flipped[hit * grid.words + word] >> shift & own_lanes; rest; rest &= rest - 1)
          correction[lowest_bit(rest)] += found >> lowest_bit(rest) & 1 ? 1 : -1;
      }
      for (; own_lanes; own_lanes &= own_lanes - 1) {
        const int bit = lowest_bit(own_lanes);
        offer_precision(curves.precision + curve_of(base + bit), stride, points_reached[bit], best[bit]);
      }
    }
  }
}

// Takes the suffix maximum. One item per (lane, category).
KERNEL(finish_curves, const f64* __restrict__ top_score, Curves curves) {
  FOR_EACH(item) {
    const i64 lane = item / curves.categories, category = item % curves.categories, area = lane / curves.thresholds;
    if (!curves.objects[category * curves.areas + area]) continue;
    const i64 origin = place_of(curves, area, category, lane % curves.thresholds * curves.points);
    const i64 stride = curves.firsts[area + 1] - curves.firsts[area];
    f64 best = 0;
    for (i64 point = curves.points; point--;)
      best = curves.precision[origin + point * stride] = larger(best, curves.precision[origin + point * stride]);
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
        *out = layout.objects[category * layout.areas + area] ? traced[place_of(layout, area, category, row)] : -1;
  }
}
