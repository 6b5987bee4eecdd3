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

// One cap's curves.
struct Curves {
  i64 categories;            // K
  i64 points;                // R
  const f64* recall_points;  // [R] ascending
  const u32* objects;        // [K, A] not ignored
  f64* precision;            // [A, T, R, K] zeroed
  f64* scores;               // [A, T, R, K] zeroed, or null
};

DEVICE i64 place_of(const Curves& curves, i64 lane, i64 point, i64 category) {
  return (lane * curves.points + point) * curves.categories + category;
}

// Positive doubles order as their bits do.
DEVICE void offer_precision(const Curves& curves, i64 lane, i64 category, i64 points_reached, f64 precision) {
  if (points_reached && precision > 0)
    atomic_max((u64*)&curves.precision[place_of(curves, lane, points_reached - 1, category)], bits_of(precision));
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
    for (i64 word = first_lane / 64; 64 * word < end_lane; ++word) {
      u32 true_positives[64], correction[64], points_reached[64];
      f64 best[64];  // the highest precision since the last point was reached
      u64 own_lanes = 0;
      for (i64 lane = larger(first_lane, 64 * word); lane < smaller(end_lane, 64 * word + 64); ++lane) {
        const f64 recall = start[lane] / objects;
        own_lanes |= 1ull << lane % 64;
        best[lane % 64] = 0;
        true_positives[lane % 64] = start[lane];
        correction[lane % 64] = start[lanes + lane];
        points_reached[lane % 64] = first_not(0, curves.points, [&](i64 r) { return curves.recall_points[r] <= recall; });
      }
      for (i64 hit = chunk.begin; hit < chunk.end; ++hit) {
        if (hits.first_cap[hit] > cap) continue;
        const u64 found = hits.found[hit * grid.words + word] & own_lanes;
        for (u64 rest = found; rest; rest &= rest - 1) {
          const int bit = lowest_bit(rest);
          const i64 lane = 64 * word + bit;
          const u32 counted = hits.ahead[(cap * hits.count + hit) * grid.areas + area] + correction[bit] + 1;
          const f64 count = ++true_positives[bit], recall = count / objects;
          u32& point = points_reached[bit];
          for (; point < curves.points && curves.recall_points[point] <= recall; ++point) {
            offer_precision(curves, lane, chunk.category, point, best[bit]);
            best[bit] = 0;
            if (curves.scores) curves.scores[place_of(curves, lane, point, chunk.category)] = hits.score[hit];
          }
          best[bit] = larger(best[bit], count / ((f64)counted + EPSILON));
        }
        for (u64 rest = hits.flipped[hit * grid.words + word] & own_lanes; rest; rest &= rest - 1)
          correction[lowest_bit(rest)] += found >> lowest_bit(rest) & 1 ? 1 : -1;
      }
      for (; own_lanes; own_lanes &= own_lanes - 1) {
        const int bit = lowest_bit(own_lanes);
        offer_precision(curves, 64 * word + bit, chunk.category, points_reached[bit], best[bit]);
      }
    }
  }
}

// Takes the suffix maximum, and marks with -1 the curves that have no objects. One item per (lane, category).
KERNEL(finish_curves, Grid grid, const f64* __restrict__ top_score, Curves curves) {
  FOR_EACH(item) {
    const i64 lane = item / curves.categories, category = item % curves.categories;
    const bool defined = curves.objects[category * grid.areas + lane / grid.thresholds];
    f64 best = 0;
    for (i64 point = curves.points; point--;) {
      const i64 at = place_of(curves, lane, point, category);
      best = larger(best, curves.precision[at]);
      curves.precision[at] = defined ? best : -1;
      if (curves.scores && (!defined || curves.recall_points[point] <= 0))
        curves.scores[at] = defined ? top_score[category] : -1;
    }
  }
}
