// Pascal VOC's inclusive pixels, its choice of a GT, and its area under a curve.
#include "common/groups.cuh"
#include "instances/hits.cuh"
#include "instances/similarities.cuh"

KERNEL(include_last_pixels, const f64* __restrict__ boxes, f64* __restrict__ inclusive) {  // [N, 4] xywh
  FOR_EACH(row) {
    const Box box = box_at(boxes, row);
    ((Box*)inclusive)[row] = {box.x, box.y, box.width + 1, box.height + 1};
  }
}

struct RowSpans {
  i32* span_first;   // [N]
  i32* span_length;  // [N]
};

// Narrows a span to its most similar GT, whether or not that is ignored or used up. The earlier GT wins a tie.
template <typename Source>
DEVICE void keep_nearest(const RowSpans& spans, const GroundTruth& ground_truth, f64 threshold, const Source& source,
                         const RowSpans& nearest, i64 row) {
  const Span span = {spans.span_first[row], spans.span_first[row] + spans.span_length[row]};
  i32 best = span.first;
  if (span.end - span.first > 1) {
    const auto similarity = similarities_of(source, ground_truth, row, span, threshold);
    f64 best_value = -1;
    similarity.each([&](i32 position) {
      const f64 value = similarity.to(position);
      if (!(value > best_value || (value == best_value && similarity.gt(position) < similarity.gt(best)))) return;
      best = position;
      best_value = value;
    });
  }
  nearest.span_first[row] = best;
  nearest.span_length[row] = span.end > span.first;
}

KERNEL(keep_nearest_boxes, RowSpans spans, GroundTruth ground_truth, f64 threshold, BoxIous similarities,
       RowSpans nearest) {
  FOR_EACH(row) keep_nearest(spans, ground_truth, threshold, similarities, nearest, row);
}

KERNEL(keep_nearest_pairs, RowSpans spans, GroundTruth ground_truth, f64 threshold, Pairs similarities,
       RowSpans nearest) {
  FOR_EACH(row) keep_nearest(spans, ground_truth, threshold, similarities, nearest, row);
}

// The area under a curve's envelope is the sum, over its true positives, of the best precision from each on, divided by
// the number of GTs. The sum is taken in fixed point, so that neither the chunks nor their order can change a bit.
struct Envelopes {
  Hits hits;
  CurveSet columns;
  const u32* before;  // the scanned counts of `count_hits`
  i64 count;          // So many columns are traced, from `first` on and `step` apart.
  i64 first;
  i64 step;
  f64* peaks;  // [chunks, T, count] first the best precision within each chunk, and then that beyond it
  u64* sums;   // [T, K, count, 2] zeroed: the high and the low digits
};

const f64 FIXED_POINT_DIGIT = 1u << 31;

// Calls `visit(copies, precision)` with a chunk's true positives in one curve, the last first. Of its copies the last
// has the highest precision, so that stands for all.
template <typename Visit>
DEVICE void each_true_positive_backwards(const Envelopes& envelopes, const Chunk& chunk, i64 curve, Visit visit) {
  if (chunk.begin >= chunk.end) return;
  const Hits& hits = envelopes.hits;
  const CurveSet& columns = envelopes.columns;
  const i64 threshold = curve / envelopes.count;
  const i64 column = envelopes.first + curve % envelopes.count * envelopes.step;
  const u32* after = envelopes.before + counter_of(hits, columns, chunk.index + 1, threshold, column);
  const u32* base =
      envelopes.before + counter_of(hits, columns, first_chunk(hits.chunks, chunk.category), threshold, column);
  const i64 curves = hits.thresholds * columns.count;
  u32 found = after[0] - base[0];
  u32 counted = after[curves] - base[curves];
  if (columns.weight) counted -= columns.ahead_base[chunk.category * columns.count + column];
#pragma unroll 1
  for (Chunk part = chunk; part.end > chunk.begin; part.end = part.begin) {
    part.begin = maximum(chunk.begin, (part.end - 1) & ~63ll);
    each_outcome(hits, columns, part, threshold, column, [&](i64 block, u64 found_rows, u64 counted_rows) {
#pragma unroll 1
      for (int bit = 63; bit >= 0; --bit) {
        if (!(counted_rows >> bit & 1)) continue;
        const i64 hit = 64 * block + bit;
        const u32 copies = columns.weight ? columns.weight[columns.group[hit] * columns.count + column] : 1;
        if (copies && found_rows >> bit & 1) {
          visit(copies, found / (f64)(counted + columns.ahead[hit * columns.count + column]));
          found -= copies;
        }
        counted -= copies;
      }
    });
  }
}

// There is one item per (chunk, threshold, traced column).
KERNEL(find_peaks, Envelopes envelopes) {
  const i64 curves = envelopes.hits.thresholds * envelopes.count;
  Chunk chunk = {-1};
  FOR_EACH(item) {
    seek_chunk(envelopes.hits.chunks, item / curves, chunk);
    f64 peak = 0;
    each_true_positive_backwards(envelopes, chunk, item % curves,
                                 [&](u32, f64 precision) { peak = maximum(peak, precision); });
    envelopes.peaks[item] = peak;
  }
}

// Replaces each chunk's peak by the best of its category's later chunks. There is one item per (category, threshold,
// traced column).
GROUP_KERNEL(carry_peaks, Envelopes envelopes) {
  const i64 curves = envelopes.hits.thresholds * envelopes.count;
  FOR_EACH_GROUP(item) {
    const i64 first = first_chunk(envelopes.hits.chunks, item / curves);
    f64* peaks = envelopes.peaks + item % curves;
    f64 beyond = 0;
    for (i64 last = first_chunk(envelopes.hits.chunks, item / curves + 1) - 1; last >= first; last -= LANES) {
      const i64 chunk = last - lane();
      f64 best = maximum(beyond, chunk >= first ? peaks[chunk * curves] : 0);
      for (int distance = 1; distance < LANES; distance *= 2)
        best = maximum(best, shuffle(best, maximum(lane() - distance, 0)));
      const f64 of_next = shuffle(best, maximum(lane() - 1, 0));
      if (chunk >= first) peaks[chunk * curves] = lane() ? of_next : beyond;
      beyond = broadcast(best, LANES - 1);
    }
  }
}

// There is one item per (chunk, threshold, traced column).
KERNEL(sum_envelopes, Envelopes envelopes) {
  const i64 curves = envelopes.hits.thresholds * envelopes.count;
  Chunk chunk = {-1};
  FOR_EACH(item) {
    seek_chunk(envelopes.hits.chunks, item / curves, chunk);
    const i64 curve = item % curves;
    f64 envelope = envelopes.peaks[item];
    u64 high = 0;
    u64 low = 0;
    each_true_positive_backwards(envelopes, chunk, curve, [&](u32 copies, f64 precision) {
      envelope = maximum(envelope, precision);
      const u64 digits = (i64)(envelope * FIXED_POINT_DIGIT * FIXED_POINT_DIGIT);
      high += copies * (digits >> 31);
      low += copies * (digits & LARGEST_I32);
    });
    if (!(high | low)) continue;
    const i64 row = curve / envelopes.count * envelopes.hits.chunks.categories + chunk.category;
    u64* sums = envelopes.sums + 2 * (row * envelopes.count + curve % envelopes.count);
    atomic_add(&sums[0], high);
    atomic_add(&sums[1], low);
  }
}

// There is one item per (threshold, category, traced column). An area is -1 without GTs.
KERNEL(finish_envelopes, Envelopes envelopes, f64* __restrict__ areas) {
  FOR_EACH(item) {
    const i64 category = item / envelopes.count % envelopes.hits.chunks.categories;
    const i64 column = envelopes.first + item % envelopes.count * envelopes.step;
    const u32 gts = gt_count(envelopes.hits, envelopes.columns, category, column);
    const f64 sum = (envelopes.sums[2 * item] + envelopes.sums[2 * item + 1] / FIXED_POINT_DIGIT) / FIXED_POINT_DIGIT;
    areas[item] = gts ? sum / gts : -1;
  }
}
