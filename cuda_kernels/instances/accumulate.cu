// Reduces the sorted detections to their hits, which hits.cuh describes, and traces precision and recall from those.
// Both halves count per chunk, scan the counts, and then go through the chunks again.
#include "common/groups.cuh"
#include "common/outcomes.cuh"
#include "instances/hits.cuh"

// A tag is all that counting needs of a row, so that the sorted order costs one small random read per row.
KERNEL(tag_rows, Stored rows, i64 flag_bytes,
       const i64* __restrict__ caps,  // [M] ascending
       i64 cap_count, i64 tag_bytes,
       const u8* __restrict__ cap_tags,        // [M + 1, tag_bytes] by the number of caps that cut the row off
       const u8* __restrict__ size_tags,       // [size classes, tag_bytes]
       const i32* __restrict__ category_axis,  // each stored category's position in the results, or -1
       i32* __restrict__ segment,              // [N] that position, or -1 for a row that is not scored
       u8* __restrict__ tags) {                // [N, tag_bytes]
  const auto tag = [&](i64 row, i64 cap_count, i64 flag_bytes, i64 tag_bytes) {
    i64 cut_by = 0;
    for (i64 cap = 0; cap < cap_count; ++cap) cut_by += rows.rank[row] >= caps[cap];
    u8 matched = 0;
    for (i64 byte = 0; byte < flag_bytes; ++byte) matched |= rows.matched[row * flag_bytes + byte];
    segment[row] = cut_by < cap_count ? category_axis[rows.category[row]] : -1;
    const u8* of_cap = cap_tags + cut_by * tag_bytes;
    const u8* of_size = size_tags + rows.size[row] * tag_bytes;
    tags[row * tag_bytes] = of_cap[0] | of_size[0] | (matched != 0) << HIT_BIT;
#pragma unroll 1
    for (i64 byte = 1; byte < tag_bytes; ++byte) tags[row * tag_bytes + byte] = of_cap[byte] | of_size[byte];
  };
  // The default sizes are passed as constants, which unrolls the loops and halves the time on the CPU.
  if (cap_count == 3 && flag_bytes == 5 && tag_bytes == 1) {
    FOR_EACH(row) tag(row, 3, 5, 1);
  } else {
    FOR_EACH(row) tag(row, cap_count, flag_bytes, tag_bytes);
  }
}

// There is one item per eight ranked rows, up to the end of the last block.
KERNEL(pack_rows, const i32* __restrict__ order, i64 count, const u8* __restrict__ tags, const i32* __restrict__ image,
       OPTIONAL const u32* __restrict__ image_weight,  // [I] 0 for an image that is left out
       Planes planes) {
  const i64 tag_bytes = planes.count / 8;
  FOR_EACH(eight) {
    i32 row[8];
    u64 chosen = ~0ull;
    for (int n = 0; n < 8; ++n) row[n] = order[minimum(8 * eight + n, count - 1)];
    for (int n = 0; n < 8 && image_weight; ++n) chosen ^= image_weight[image[row[n]]] ? 0 : 0xffull << 8 * n;
#pragma unroll 1
    for (i64 byte = 0; byte < tag_bytes; ++byte) {
      u64 flags = 0;
      for (int n = 0; n < 8; ++n) flags |= (u64)tags[row[n] * tag_bytes + byte] << 8 * n;
      store_transposed(planes, eight, byte, flags & chosen);
    }
  }
}

// A chunk of rows has a counter of plain false positives for each scope, and then these two.
enum RowCounter { HITS_COUNTER, SCORED_COUNTER, FURTHER_COUNTERS };

DEVICE u64 rows_of_counter(const RankedRows& rows, i64 block, u32 counter) {
  if (counter == rows.scopes + HITS_COUNTER) return plane_at(rows.tags, block, HIT_BIT);
  if (counter == rows.scopes + SCORED_COUNTER) return plane_at(rows.tags, block, FIRST_CAP_BIT + rows.caps - 1);
  return plain_false_positives(rows, block, counter / (u32)rows.caps, counter % (u32)rows.caps);
}

DEVICE u32 count_in(const RankedRows& rows, const Chunk& chunk, u32 counter) {
  u32 count = 0;
  each_block(chunk, [&](i64 block, u64 own) { count += count_bits(own & rows_of_counter(rows, block, counter)); });
  return count;
}

// There is one item per (chunk, counter).
KERNEL(count_rows, RankedRows rows, u32* __restrict__ counts) {
  const i64 counters = rows.scopes + FURTHER_COUNTERS;
  Chunk chunk = {-1};
  FOR_EACH(item) {
    seek_chunk(rows.chunks, item / counters, chunk);
    counts[item] = count_in(rows, chunk, item % counters);
  }
}

// A lane takes this many consecutive rows at a time. On a GPU their loads then overlap, and few rounds are needed.
const int SCANNED_AT_ONCE = LANES == 1 ? 1 : 16;

// Replaces each count by the sum of those above it in its column, and fills a further row with the totals. Sums may
// wrap, since only their differences are used. There is one item per column.
GROUP_KERNEL(scan_columns, u32* counts, i64 rows, i64 columns) {  // [rows + 1, columns]
  FOR_EACH_GROUP(column) {
    u32 above = 0;
    for (i64 top = 0; top <= rows; top += LANES * SCANNED_AT_ONCE) {
      const i64 first = top + lane() * SCANNED_AT_ONCE;
      u32 own[SCANNED_AT_ONCE];
      u32 sum = 0;
      for (int n = 0; n < SCANNED_AT_ONCE; ++n) own[n] = first + n < rows ? counts[(first + n) * columns + column] : 0;
      for (const u32 count : own) sum += count;
      const u32 through = above + group_scan(sum);
      u32 running = through - sum;
      for (int n = 0; n < SCANNED_AT_ONCE; ++n) {
        if (first + n <= rows) counts[(first + n) * columns + column] = running;
        running += own[n];
      }
      above = broadcast(through, LANES - 1);
    }
  }
}

// These arrays are sized by a guess. Hits beyond it are dropped, and the host, which reads `total`, starts again.
struct HitList {
  i64 capacity;
  i64* total;      // [1]
  i32* starts;     // [K + 1] each category's first hit
  i32* position;   // [H] in the ranking
  u32* ahead;      // [H, scopes] the plain false positives of its category that rank ahead of it
  f64* top_score;  // [K]
};

// There is one item per (part, counter). Parts may be shorter than chunks, which makes the items short and the scan no
// longer.
KERNEL(list_hits, RankedRows rows, Chunks parts,
       const u32* __restrict__ before,  // [chunks + 1, counters] the scanned counts
       const i32* __restrict__ order, const f64* __restrict__ score, HitList list) {
  const i64 counters = rows.scopes + FURTHER_COUNTERS;
  const auto hits_before = [&](i64 chunk) { return (i64)before[chunk * counters + rows.scopes + HITS_COUNTER]; };
  Chunk part = {-1};
  FOR_EACH(item) {
    const i64 counter = item % counters;
    seek_chunk(parts, item / counters, part);
    const Chunk ahead = chunk_ahead_of(rows.chunks, parts, part);
    const bool lists_scores = counter == rows.scopes + SCORED_COUNTER;
    if (!lists_scores && hits_before(ahead.index) == hits_before(ahead.index + 1)) continue;
    const i64 first = first_chunk(rows.chunks, part.category);
    const auto counted_before = [&](i64 chunk) {
      return before[chunk * counters + counter] - before[first * counters + counter];
    };
    u32 counted = counted_before(ahead.index) + count_in(rows, ahead, counter);
    if (lists_scores) {
      if (part.index == first_chunk(parts, part.category)) {
        list.starts[part.category] = minimum(hits_before(first), list.capacity);
        if (!counted_before(first_chunk(rows.chunks, part.category + 1))) list.top_score[part.category] = 0;
      }
      if (part.index == 0) {
        *list.total = hits_before(first_chunk(rows.chunks, rows.chunks.categories));
        list.starts[rows.chunks.categories] = minimum(*list.total, list.capacity);
      }
      each_block(part, [&](i64 block, u64 own) {
        const u64 scored = counted ? 0 : own & rows_of_counter(rows, block, counter);
        if (scored) list.top_score[part.category] = score[order[64 * block + lowest_bit(scored)]];
        counted += scored != 0;
      });
      continue;
    }
    i64 hit = hits_before(ahead.index) + count_in(rows, ahead, rows.scopes + HITS_COUNTER);
    each_block(part, [&](i64 block, u64 own) {
      const u64 of_counter = own & rows_of_counter(rows, block, counter);
      for (u64 rest = own & plane_at(rows.tags, block, HIT_BIT); rest && hit < list.capacity; rest &= rest - 1) {
        if (counter < rows.scopes)
          list.ahead[hit * rows.scopes + counter] = counted + count_bits(of_counter & below_lowest(rest));
        else
          list.position[hit] = 64 * block + lowest_bit(rest);
        ++hit;
      }
      counted += count_bits(of_counter);
    });
  }
}

// There is one item per GROUP_VALUES hits that there is capacity for, up to the end of the last block.
GROUP_KERNEL(pack_hits, const i32* __restrict__ position, const i32* __restrict__ order, const u8* __restrict__ tags,
             Stored rows, Grid grid, Hits hits) {
  const i64 tag_bytes = hits.first_found_plane / 8;
  const i64 count = hits.chunks.starts[hits.chunks.categories];
  FOR_EACH_GROUP(item) {
    if ((item * GROUP_VALUES & -64) >= count) continue;
    const i64 first = item * GROUP_VALUES + lane() * VECTOR;
    i64 row[VECTOR];
    for (int n = 0; n < VECTOR; ++n) {
      row[n] = order[position[minimum(first + n, count - 1)]];
      if (first + n < count) hits.score[first + n] = rows.score[row[n]];
      if (LANES > 1) continue;
      const i64 soon = order[position[minimum(first + n + VECTOR, count - 1)]];
      prefetch(order + position[minimum(first + n + 3 * VECTOR, count - 1)]);
      prefetch(rows.score + soon);
      prefetch(rows.size + soon);
      prefetch(rows.matched + soon * grid.flag_bytes);
      prefetch(rows.ignored + soon * grid.flag_bytes);
    }
    const auto gather = [&](auto byte_of) {
      u64 flags = 0;
      for (int n = 0; n < VECTOR; ++n) flags |= (u64)byte_of(row[n]) << 8 * n;
      return flags;
    };
    const auto store = [&](i64 byte, u64 flags) {
      store_transposed<LANES_OF_EIGHT>(hits.planes, first >> 3, byte, flags << 8 * (first & 7));
    };
#pragma unroll 1
    for (i64 byte = 0; byte < tag_bytes; ++byte) store(byte, gather([&](i64 r) { return tags[r * tag_bytes + byte]; }));
#pragma unroll 1
    for (i64 byte = 0; byte < grid.flag_bytes; ++byte) {
      const u64 matched = gather([&](i64 r) { return rows.matched[r * grid.flag_bytes + byte]; });
      const u64 ignored = gather([&](i64 r) { return rows.ignored[r * grid.flag_bytes + byte]; });
      const u64 inside = gather([&](i64 r) { return ((const u8*)&grid.inside[rows.size[r] * grid.words])[byte]; });
      const u64 found = true_positives(matched, ignored);
      store(hits.first_found_plane / 8 + byte, found);
      store(hits.first_counted_plane / 8 + byte, found | false_positives(matched, inside));
    }
  }
}

KERNEL(count_ground_truth, const i32* __restrict__ image, const i32* __restrict__ category,
       const u16* __restrict__ size, OPTIONAL const u32* __restrict__ image_weight,
       const i32* __restrict__ category_axis, Grid grid,
       u32* __restrict__ counts) {  // [K, A] zeroed
  FOR_EACH(gt) {
    const i32 position = category_axis[category[gt]];
    if (position < 0 || (image_weight && !image_weight[image[gt]])) continue;
#pragma unroll 1
    for (i64 area = 0; area < grid.area_count; ++area)
      if (size_counts_at(grid, size[gt], area * grid.threshold_count))
        atomic_add(&counts[position * grid.area_count + area], 1u);
  }
}

// There is one item per (chunk, threshold, column), or with weights per VECTOR columns.
KERNEL(count_hits, Hits hits, CurveSet columns, u32* __restrict__ counts) {  // [chunks + 1, 2, T, B]
  const i64 curves = hits.thresholds * columns.count;
  const int width = columns.weight ? VECTOR : 1;
  Chunk chunk = {-1};
  FOR_EACH(item) {
    seek_chunk(hits.chunks, item * width / curves, chunk);
    const u32 curve = item * width - chunk.index * curves;
    const u32 threshold = curve / (u32)columns.count;
    const u32 column = curve % (u32)columns.count;
    u32 sums[2][VECTOR] = {};
    const auto add = [&](i64 block, u64 rows, u32* sum) {
      if (!columns.weight) sum[0] += count_bits(rows);
      for (; columns.weight && rows; rows &= rows - 1) {
        const u32* weight = columns.weight + columns.group[64 * block + lowest_bit(rows)] * columns.count + column;
        for (int n = 0; n < VECTOR; ++n) sum[n] += weight[n];
      }
    };
    each_outcome(hits, columns, chunk, threshold, column, [&](i64 block, u64 found, u64 counted) {
      add(block, found, sums[0]);
      if (columns.ahead) add(block, counted & ~found, sums[1]);
    });
    u32* own = counts + counter_of(hits, columns, chunk.index, threshold, column);
    for (int n = 0; n < VECTOR && n < width; ++n) {
      own[n] = sums[0][n];
      own[curves + n] = sums[0][n] + sums[1][n];
    }
  }
}

// There is one item per (threshold, category, column). Recall is -1 without GTs.
KERNEL(measure_recall, Hits hits, CurveSet columns, const u32* __restrict__ before, f64* __restrict__ recall) {
  FOR_EACH(item) {
    const i64 column = item % columns.count;
    const u32 category = (u32)(item / columns.count) % (u32)hits.chunks.categories;
    const u32 threshold = (u32)(item / columns.count) / (u32)hits.chunks.categories;
    const auto found_before = [&](i64 k) {
      return before[counter_of(hits, columns, first_chunk(hits.chunks, k), threshold, column)];
    };
    const u32 gts = gt_count(hits, columns, category, column);
    recall[item] = gts ? (found_before(category + 1) - found_before(category)) / (f64)gts : -1;
  }
}

struct RecallPoints {
  i64 count;          // R
  const f64* value;   // [R] ascending
  const i32* row;     // [R] each one's position in the caller's order, which is that of the results
  const f64* cutoff;  // [R] a curve whose recall stays below this is 0 at the point
  f64 epsilon;        // added to the divisor of precision
};

// Only some columns are traced: `count` of them, from `first` on and `step` apart.
struct Traced {
  i64 count;
  i64 first;
  i64 step;
  f64* precision;        // [T, R, K, count] zeroed
  OPTIONAL f64* scores;  // likewise
};

// The fewest true positives whose recall, as a division rounds it, reaches each point. None are enough past the last.
// There is one item per entry.
KERNEL(count_needed, const u32* __restrict__ gt_counts, RecallPoints points, u32* __restrict__ needed) {  // [.., R + 1]
  FOR_EACH(entry) {
    const u32 curve = entry / (points.count + 1);
    const i64 point = entry - curve * (points.count + 1);
    const f64 gts = gt_counts[curve];
    const f64 recall = points.value[minimum(point, points.count - 1)];
    const i64 nearest = (i64)(recall * gts + 0.5);
    needed[entry] = point == points.count || gts == 0 ? ~0u : nearest + (nearest / gts < recall);
  }
}

// Traces one chunk of N neighbouring curves. A true positive is the first to reach the points above the last one's
// recall, and gives them its score. Its precision goes, as a maximum, to the highest point that it reaches. Of its
// copies the last has both the highest recall and the highest precision, so that stands for all.
template <int N, bool WEIGHTED>
DEVICE void trace_chunk(const Hits& hits, const CurveSet& columns, const u32* before, const u32* all_needed,
                        const RecallPoints& points, const Traced& out, const Chunk& chunk, i64 threshold, i64 slot) {
  const i64 column = out.first + slot * out.step;
  const i64 stride = hits.chunks.categories * out.count;
  const i64 origin = threshold * points.count * stride + chunk.category * out.count + slot;
  const u32* own = before + counter_of(hits, columns, chunk.index, threshold, column);
  const u32* base = before + counter_of(hits, columns, first_chunk(hits.chunks, chunk.category), threshold, column);
  const i64 curves = hits.thresholds * columns.count;
  const u32* needed_at[N];
  u32 found[N], counted[N], needed[N];
  u32 best_found[N], best_counted[N];  // The best precision, as a fraction, since a point was last reached.
  i32 reached[N], reached_at_first[N];
  for (int n = 0; n < N; ++n) {
    const i64 gts = gt_count_entry(hits, columns, chunk.category, column + n);
    if (N == 1 && !columns.gt_counts[gts]) return;
    needed_at[n] = all_needed + gts * (points.count + 1);
    found[n] = own[n] - base[n];
    counted[n] = own[curves + n] - base[curves + n];
    if (WEIGHTED) counted[n] -= columns.ahead_base[chunk.category * columns.count + column + n];
    const auto is_reached = [&](i64 point) { return needed_at[n][point] <= found[n]; };
    reached[n] = reached_at_first[n] = partition_point(0, points.count, is_reached);
    needed[n] = needed_at[n][reached[n]];
    best_found[n] = 0;
    best_counted[n] = 1;
  }
  // Other chunks may offer to a chunk's first point and to its last. Positive doubles order as their bits do.
  const auto offer_best = [&](int n, bool is_last) {
    if (!best_found[n] || !reached[n]) return;
    f64* target = &out.precision[origin + points.row[reached[n] - 1] * stride + n];
    const f64 precision = best_found[n] / (best_counted[n] + points.epsilon);
    if (is_last || reached[n] == reached_at_first[n])
      atomic_max((u64*)target, bits_of(precision));
    else
      *target = precision;
  };
  each_outcome(hits, columns, chunk, threshold, column, [&](i64 block, u64 found_rows, u64 counted_rows) {
    for (u64 rest = WEIGHTED ? counted_rows : found_rows; rest; rest &= rest - 1) {
      const i64 hit = 64 * block + lowest_bit(rest);
      u32 in_block = 0;
      if (WEIGHTED) {
        const u32* weight = columns.weight + columns.group[hit] * columns.count + column;
        for (int n = 0; n < N; ++n) counted[n] += weight[n];
        if (!(found_rows & rest & -rest)) continue;
        for (int n = 0; n < N; ++n) found[n] += weight[n];
      } else {
        in_block = 1 + count_bits(counted_rows & below_lowest(rest));
        ++found[0];
      }
      for (int n = 0; n < N; ++n) {
        if (found[n] >= needed[n]) {
          offer_best(n, false);
          best_found[n] = 0;
          do {
            if (out.scores) out.scores[origin + points.row[reached[n]] * stride + n] = hits.score[hit];
            needed[n] = needed_at[n][++reached[n]];
          } while (found[n] >= needed[n]);
        }
        // The later of two equal fractions wins, because epsilon lowers 1 / 1 and no other.
        const u32 all_counted = counted[n] + in_block + columns.ahead[hit * columns.count + column + n];
        const bool is_best = (u64)found[n] * best_counted[n] >= (u64)best_found[n] * all_counted;
        best_found[n] = is_best ? found[n] : best_found[n];
        best_counted[n] = is_best ? all_counted : best_counted[n];
      }
    }
    if (!WEIGHTED) counted[0] += count_bits(counted_rows);
  });
  for (int n = 0; n < N; ++n) offer_best(n, true);
}

// There is one item per (chunk, threshold, traced column), or with weights per VECTOR columns.
KERNEL(trace_curves, Hits hits, CurveSet columns, const u32* __restrict__ before, const u32* __restrict__ needed,
       RecallPoints points, Traced out) {
  const i64 curves = hits.thresholds * out.count;
  const int width = columns.weight ? VECTOR : 1;
  Chunk chunk = {-1};
  FOR_EACH(item) {
    seek_chunk(hits.chunks, item * width / curves, chunk);
    if (chunk.begin >= chunk.end) continue;
    const u32 curve = item * width - chunk.index * curves;
    const u32 threshold = curve / (u32)out.count;
    const u32 slot = curve % (u32)out.count;
    if (columns.weight)
      trace_chunk<VECTOR, true>(hits, columns, before, needed, points, out, chunk, threshold, slot);
    else
      trace_chunk<1, false>(hits, columns, before, needed, points, out, chunk, threshold, slot);
  }
}

// Gives each sharer the highest precision of those up to it. Most GPUs compare integers much faster than doubles.
template <int SHARERS>
DEVICE f64 running_maximum(f64 precision) {
  return from_bits(group_scan<SHARERS>(bits_of(precision), [](u64 a, u64 b) { return maximum(a, b); }));
}

// Takes the envelope, which is each curve's maximum from a point on. A curve without GTs is -1 throughout. At recall 0
// pycocotools gives the score of the category's best detection, even if that is no true positive.
// There is one item per threshold and VECTOR neighbouring entries of [K, traced columns]. Its sharers take the points,
// from the last one down.
template <int SHARERS>
DEVICE void finish_item(const Hits& hits, const CurveSet& columns, const f64* __restrict__ recall,
                        const RecallPoints& points, const Traced& out, i64 item) {
  const i64 stride = hits.chunks.categories * out.count;
  const i64 vectors = (stride + VECTOR - 1) / VECTOR;
  const i64 threshold = item / vectors;
  const u32 first = item % vectors * VECTOR;
  const int width = minimum<i64>(VECTOR, stride - first);
  f64 last_recall[VECTOR], unreached[VECTOR], top_score[VECTOR];
  f64 best[VECTOR] = {};
  for (int n = 0; n < width; ++n) {
    const u32 category = (first + n) / (u32)out.count;
    const i64 column = out.first + (first + n) % (u32)out.count * out.step;
    last_recall[n] = recall[(threshold * hits.chunks.categories + category) * columns.count + column];
    unreached[n] = minimum(last_recall[n], 0.0);
    top_score[n] = hits.top_score[category];
  }
  for (i64 highest = points.count - 1; highest >= 0; highest -= SHARERS) {
    const bool has_point = sharer<SHARERS>() <= highest;
    const i64 point = has_point ? highest - sharer<SHARERS>() : 0;
    const i64 origin = (threshold * points.count + points.row[point]) * stride + first;
    const f64 cutoff = points.cutoff[point];
    const i64 to_later_point = (points.row[maximum<i64>(point - 8, 0)] - points.row[point]) * stride;
    const auto finish = [&](f64* __restrict__ values, auto value_of) {
      prefetch(values + to_later_point + width - 1);
      for (int n = 0; n < width; ++n) {
        const f64 value = value_of(n, has_point ? values[n] : 0);
        const f64 otherwise = unreached[n];  // Read either way, so that the loop has no branch.
        if (has_point) values[n] = last_recall[n] >= cutoff ? value : otherwise;
      }
    };
    finish(out.precision + origin, [&](int n, f64 offered) {
      const f64 envelope = running_maximum<SHARERS>(maximum(best[n], offered));
      best[n] = from_sharer<SHARERS>(envelope, SHARERS - 1);
      return envelope;
    });
    if (!out.scores) continue;
    const bool is_zero = points.value[point] <= 0;
    finish(out.scores + origin, [&](int n, f64 score) { return is_zero ? top_score[n] : score; });
  }
}

KERNEL(finish_curves, Hits hits, CurveSet columns, const f64* __restrict__ recall, RecallPoints points, Traced out) {
  FOR_EACH(item) finish_item<1>(hits, columns, recall, points, out, item);
}

GROUP_KERNEL(finish_few_curves, Hits hits, CurveSet columns, const f64* __restrict__ recall, RecallPoints points,
             Traced out) {
  FOR_EACH_GROUP(item) finish_item<LANES>(hits, columns, recall, points, out, item);
}
