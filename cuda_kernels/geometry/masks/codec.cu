// What only the codec and the export need: runs to strings and to pixels, merging, and a whole matrix of box IoUs.
// rle.cu describes the strings.
#include "geometry/masks/runs.cuh"
#include "instances/spatial_index.cuh"

// Returns the code of a stored count: up to seven characters, the first in the lowest byte.
DEVICE u64 encode_count(i64 count) {
  u64 code = 0;
  for (int shift = 0;; shift += 8) {
    const u64 digit = count & 31;
    count >>= 5;
    const bool more = count != (digit & 16 ? -1 : 0);
    code |= ('0' + digit + (more ? 32 : 0)) << shift;
    if (!more) return code;
  }
}

// Encodes one mask's counts as they are, zeros included.
KERNEL(encode_counts, const i64* __restrict__ counts, u64* __restrict__ codes) {
  FOR_EACH(index) codes[index] = encode_count(counts[index] - (index > 2 ? counts[index - 2] : 0));
}

// Tells whether a count ends at this edge of a run. Equal edges cancel in pairs; the image's end is encoded separately.
DEVICE bool ends_count(const u32* edges, i64 first, i64 end, i64 index, u32 total) {
  if (edges[index] == total || (index + 1 < end && edges[index + 1] == edges[index])) return false;
  i64 equal = index;
  while (equal > first && edges[equal - 1] == edges[index]) --equal;
  return (index - equal) % 2 == 0;
}

// A mask's string is the nonzero bytes of its edges' codes, and then of its tail. Each mask is an item.
GROUP_KERNEL(encode_masks, const Mask* __restrict__ masks, const Run* __restrict__ runs,
             u64* __restrict__ codes,    // [2R]
             u64* __restrict__ tails) {  // [N]
  const u32* edges = (const u32*)runs;
  FOR_EACH_GROUP(row) {
    const Mask& mask = masks[row];
    const i64 first = 2 * mask.first;
    const i64 end = 2 * mask.end;
    const i64 total = mask.height * mask.width;
    const Share share = lane_share(first, end);
    i64 earlier[3] = {0, 0, 0};  // The last three counts ended here, latest first.
    i64 known = 0;
    for (i64 index = share.first - 1; index >= first && known < 3; --index)
      if (ends_count(edges, first, end, index, total)) earlier[known++] = edges[index];
    const auto encode = [&](i64 edge) {
      const u64 code = encode_count(edge - earlier[0] - (known++ > 2 ? earlier[1] - earlier[2] : 0));
      earlier[2] = earlier[1];
      earlier[1] = earlier[0];
      earlier[0] = edge;
      return code;
    };
    for (i64 index = share.first; index < share.end; ++index)
      codes[index] = ends_count(edges, first, end, index, total) ? encode(edges[index]) : 0;
    if (lane() == LANES - 1) tails[row] = encode(total);
  }
}

// Finds the pixels that at least `depth` of `count` masks have. There is one item.
KERNEL(merge_masks, const Mask* __restrict__ masks, i64 count, const Run* __restrict__ runs, i64 depth,
       Mask* __restrict__ merged, Run* __restrict__ merged_runs) {  // [1], [R]
  FOR_EACH(only) {
    i64 filled = 0;
    for (i64 row = 0; row < count; ++row)
      for (u64 run = masks[row].first; run < masks[row].end; ++run) merged_runs[filled++] = runs[run];
    keep_covered(merged_runs, filled, depth);
    MaskTally tally;
    for (i64 run = 0; run < filled; ++run) tally.add(merged_runs[run].start, merged_runs[run].end, merged->height);
    tally.write_to(*merged, merged->height);
    merged->end = filled;
  }
}

// Each mask is an item. They all have one size.
GROUP_KERNEL(decode_masks, const Mask* __restrict__ masks, const Run* __restrict__ runs,
             u8* __restrict__ pixels) {  // [N, W, H] zeroed
  FOR_EACH_GROUP(row) {
    const Mask& mask = masks[row];
    u8* own = pixels + row * mask.height * mask.width;
    for (u64 run = mask.first; run < mask.end; ++run) {
      const i64 end = runs[run].end;
#pragma unroll 1
      for (i64 pixel = (i64)runs[run].start + lane(); pixel < end; pixel += LANES) own[pixel] = 1;
    }
  }
}

// Each detection is an item.
KERNEL(measure_all_boxes, const f64* __restrict__ boxes,  // [D, 4] xywh
       SpatialIndex index,
       const f64* __restrict__ gt_boxes,  // [G, 4] xywh
       const u8* __restrict__ gt_flags,   // [G]
       f64* __restrict__ iou) {           // [D, G]
  FOR_EACH(row) {
    const Box box = box_at(boxes, row);
    f64* own = iou + row * index.count;
    for (i64 gt = 0; gt < index.count; ++gt) own[gt] = 0;
    search_by_iou(index, Span{0, (i32)index.count}, box, EPSILON, [&](i32 position) {  // Any overlap reaches that.
      const i32 gt = gt_at(index, position);
      own[gt] = box_iou(box, box_at(gt_boxes, gt), gt_flags[gt] & IOU_OVER_DETECTION);
    });
  }
}
