// Reduces the sorted detections to their hits: count per chunk, scan, fill.
//
// A detection that matched nothing counts in an area range if its own area lies in it, whatever the threshold. So one
// running count per (cap, size class) serves every criterion.
#include "common/chunks.cuh"
#include "common/grid.cuh"
#include "common/stored.cuh"
#include "stages/hits.cuh"

DEVICE i64 size_count(const Grid& grid) { return 2 * grid.edge_count + 1; }

// A tag is all that the counting needs of a row, so that it costs one random read:  (first cap, size class) << 1 | hit
KERNEL(tag_rows, Stored rows, Grid grid, const i64* __restrict__ caps, i64 cap_count,  // [M] ascending
       const i32* __restrict__ category_axis,  // each stored category's position in the results, or -1
       i32* __restrict__ segment,              // [N] that position, or -1 for a row that is not scored
       u32* __restrict__ tag) {                // [N]
  FOR_EACH(row) {
    i64 first_cap = 0;
    for (i64 cap = 0; cap < cap_count; ++cap) first_cap += !(rows.rank[row] < caps[cap]);
    u8 any_criterion = 0;
    for (i64 byte = 0; byte < grid.flag_bytes; ++byte) any_criterion |= rows.matched[row * grid.flag_bytes + byte];
    segment[row] = first_cap < cap_count ? category_axis[rows.category[row]] : -1;
    tag[row] = (first_cap * size_count(grid) + rows.size[row]) << 1 | (any_criterion != 0);
  }
}

struct Sorted {
  const i32* order;                  // [N] stored rows by category, descending score, image and rank
  const u32* tag;                    // [N] in that order
  OPTIONAL const u32* image_weight;  // [I] 1 for an image to score and 0 for the others, or null for all ones
  i64 caps;                          // M
  i64 counters;                      // per chunk: one for each (cap, size class), and the last for hits
};

DEVICE u32 weight_at(const Sorted& sorted, const Stored& rows, i64 at) {
  return sorted.image_weight ? sorted.image_weight[rows.image[sorted.order[at]]] : 1;
}

KERNEL(count_rows, Sorted sorted, Stored rows, Chunks chunks, u32* __restrict__ counts) {  // [chunks, counters] zeroed
  FOR_EACH(index) {
    const Chunk chunk = chunk_at(chunks, index);
    u32* own = counts + index * sorted.counters;
    u32 hits = 0;
    for (i64 at = chunk.begin; at < chunk.end; ++at) {
      const u32 weight = weight_at(sorted, rows, at);
      own[sorted.tag[at] >> 1] += weight;
      hits += sorted.tag[at] & weight;
    }
    own[sorted.counters - 1] = hits;
  }
}

// Sums each counter over the earlier chunks of the same category. One item per (category, counter).
KERNEL(scan_chunks, Chunks chunks, i64 counters,
       const u32* __restrict__ counts,  // [chunks, counters]
       u32* __restrict__ before,        // [chunks, counters]
       u32* __restrict__ totals) {      // [K, counters]
  i64 category = -1, begin = 0, end = 0;
  FOR_EACH(item) {
    if (item >= (category + 1) * counters)
      category = item / counters, begin = first_chunk(chunks, category), end = first_chunk(chunks, category + 1);
    const i64 counter = item - category * counters;
    u32 sum = 0;
#pragma unroll 8
    for (i64 chunk = begin; chunk < end; ++chunk) {
      before[chunk * counters + counter] = sum;
      sum += counts[chunk * counters + counter];
    }
    totals[item] = sum;
  }
}

KERNEL(list_hits, Sorted sorted, Stored rows, Chunks chunks, Grid grid,
       const i32* __restrict__ first_hit,  // [K]
       u32* __restrict__ running,          // [chunks, counters] from scan_chunks; used up
       Hits hits) {
  const u32 sizes = size_count(grid);
  FOR_EACH(index) {
    const Chunk chunk = chunk_at(chunks, index);
    if (chunk.begin >= chunk.end) continue;
    u32* own = running + index * sorted.counters;
    i64 hit = first_hit[chunk.category] + own[sorted.counters - 1];
    for (i64 at = chunk.begin; at < chunk.end; ++at) {
      const u32 weight = weight_at(sorted, rows, at), bucket = sorted.tag[at] >> 1;
      if (sorted.tag[at] & weight) {
        const i32 row = sorted.order[at];
        hits.score[hit] = rows.score[row];
        hits.first_cap[hit] = bucket / sizes;
        for (i64 word = 0; word < grid.words; ++word) {
          const u64 ignored = load_criteria(grid, rows.ignored, row, word);
          const u64 found = load_criteria(grid, rows.matched, row, word) & ~ignored;
          const u64 counted = grid.inside[bucket % sizes * grid.words + word];
          hits.found[hit * grid.words + word] = found;
          hits.flipped[hit * grid.words + word] = (found & ~counted) | (ignored & counted);
        }
        for (i64 area = 0; area < grid.area_count; ++area) {
          u32 ahead = 0;
          for (i64 cap = 0; cap < sorted.caps; ++cap) {
            for (i32 size = grid.area_sizes[2 * area]; size <= grid.area_sizes[2 * area + 1]; ++size)
              ahead += own[cap * sizes + size];
            hits.ahead[(cap * hits.count + hit) * grid.area_count + area] = ahead;
          }
        }
        ++hit;
      }
      own[bucket] += weight;
    }
  }
}

// The reference reports, at recall 0, the score of the category's best detection even if that is no true positive.
// It is first in its cell, so every cap admits it. One item per category.
KERNEL(find_top_scores, Sorted sorted, Stored rows, Chunks chunks, f64* __restrict__ top_score) {
  FOR_EACH(category) {
    i64 at = chunks.starts[category];
    while (at < chunks.starts[category + 1] && !weight_at(sorted, rows, at)) ++at;
    top_score[category] = at < chunks.starts[category + 1] ? rows.score[sorted.order[at]] : 0;
  }
}

KERNEL(count_ground_truth, const i32* __restrict__ image, const i32* __restrict__ category,
       const u16* __restrict__ size, OPTIONAL const u32* __restrict__ image_weight,
       const i32* __restrict__ category_axis, Grid grid,
       u32* __restrict__ counts) {  // [K, size classes] zeroed
  FOR_EACH(gt) {
    const i32 position = category_axis[category[gt]];
    if (position >= 0 && (!image_weight || image_weight[image[gt]]))
      atomic_add(&counts[position * size_count(grid) + size[gt]], 1u);
  }
}
