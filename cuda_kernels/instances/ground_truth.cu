// Prepares ground truth: applies the protocol's treatments, and builds the index of spatial_index.cuh.
#include "common/grid.cuh"
#include "instances/spatial_index.cuh"

KERNEL(classify_ground_truth, const u8* __restrict__ facts, const f64* __restrict__ area,  // [G]
       const u8* __restrict__ treatments,                            // one for each value of `facts`
       Grid grid, u8* __restrict__ flags, u16* __restrict__ size) {  // [G]
  FOR_EACH(gt) {
    flags[gt] = treatments[facts[gt]];
    size[gt] = flags[gt] & IGNORED ? 0 : size_class(grid, area[gt]);
  }
}

KERNEL(number_rows, const i32* __restrict__ order, i64 first_id, i64* __restrict__ id) {
  FOR_EACH(row) id[row] = first_id + order[row];
}

const int CURVE_BITS = 26;  // for each coordinate
const f64 FAR = 1e300;      // An interval that ends here has no end.

// Returns how far along a Hilbert curve a point lies. Any stretch of that curve stays within a compact region.
DEVICE u64 hilbert_distance(u32 x, u32 y) {
  u64 distance = 0;
#pragma unroll 1
  for (int bit = CURVE_BITS - 1; bit >= 0; --bit) {
    const u32 right = x >> bit & 1;
    const u32 lower = y >> bit & 1;
    distance = distance << 2 | (3 * right ^ lower);
    // The curve runs through an upper quarter mirrored on a diagonal: the main one on the left, the other on the right.
    const u32 mirror = (x ^ y ^ -right) * !lower;
    x ^= mirror;
    y ^= mirror;
  }
  return distance;
}

// Returns a key under which boxes that are near each other sort near each other, whatever the unit of their
// coordinates.
//
// The plane is cut into square rings around the origin, each twice as wide as the last, and a Hilbert curve runs
// through each ring. So a box far from all the others does not make their grid any coarser. The key has 11 bits for the
// ring and 2 * CURVE_BITS for the curve.
DEVICE u64 locality_key(const Box& box) {
  if (is_empty(box) || !is_bounded(box)) return 0;
  const f64 x = box.x + 0.5 * box.width;
  const f64 y = box.y + 0.5 * box.height;
  const u64 ring = maximum<u64>(bits_of(maximum(fabs(x), fabs(y))) >> 52, 1);  // the exponent
  const f64 inner_edge = from_bits(ring << 52);  // Both coordinates are within twice this.
  const f64 steps = 0.25 * ((1 << CURVE_BITS) - 1);
  return ring << 2 * CURVE_BITS | hilbert_distance((x / inner_edge + 2) * steps, (y / inner_edge + 2) * steps);
}

// There is one item per GT. It gives three sort keys. The last two are 0 throughout a cell that is not crowded.
KERNEL(make_locality_keys, CellIndex ground_truth, const f64* __restrict__ boxes, i64 use_cats,
       i32* __restrict__ cell_first,                             // [G] the first GT of each GT's cell
       i32* __restrict__ key_high, i32* __restrict__ key_low) {  // [G] the halves of its locality key
  CellFinder finder;
  FOR_EACH(gt) {
    const Span cell = finder.find(ground_truth, use_cats, ground_truth.image[gt], ground_truth.category[gt]);
    const u64 key = cell.end - cell.first > FEW_GTS ? locality_key(box_at(boxes, gt)) : 0;
    cell_first[gt] = cell.first;
    key_high[gt] = key >> 32;
    key_low[gt] = (u32)key;
  }
}

// A child whose interval ends before it begins is wanted by no search.
template <typename IntervalOf>
DEVICE void make_axis(i64 children, IntervalOf interval_of, NodeAxis& result) {
  NodeAxis axis = {{FAR, -FAR}};
  // The bins reach only to the second outermost end on each side, so that one huge or distant child makes none wider.
  Interval outermost = {FAR, -FAR};
  Interval ends = outermost;
#pragma unroll 1
  for (i64 child = 0; child < children; ++child) {
    const Interval interval = interval_of(child);
    axis.covered = {minimum(axis.covered.low, interval.low), maximum(axis.covered.high, interval.high)};
    if (interval.low > -FAR) {
      ends.low = minimum(ends.low, maximum(outermost.low, interval.low));
      outermost.low = minimum(outermost.low, interval.low);
    }
    if (interval.high < FAR) {
      ends.high = maximum(ends.high, minimum(outermost.high, interval.high));
      outermost.high = maximum(outermost.high, interval.high);
    }
  }
  if (ends.high - ends.low > 1 / FAR) {
    // One more bin on each side lets a search beside the node find at most the outermost child.
    const f64 padding = (ends.high - ends.low) * (1.01 / (AXIS_BINS - 3));
    axis.binned = {ends.low - padding, ends.high + padding};
    axis.scale = ((f64)AXIS_BINS - 0.95) / (axis.binned.high - axis.binned.low);
  }
#pragma unroll 1
  for (i64 child = 0; child < children; ++child) {
    const Interval interval = interval_of(child);
    if (interval.low > interval.high) continue;
    axis.bins[bin_of(axis, interval.low)].begun |= 1ull << child;
    axis.bins[bin_of(axis, interval.high)].unfinished |= 1ull << child;
  }
#pragma unroll 1
  for (int bin = 1; bin < AXIS_BINS; ++bin) {
    axis.bins[bin].begun |= axis.bins[bin - 1].begun;
    axis.bins[AXIS_BINS - 1 - bin].unfinished |= axis.bins[AXIS_BINS - bin].unfinished;
  }
  result = axis;
}

DEVICE Interval interval_of_box(const Box& box, bool crowd, i64 axis) {
  if (is_empty(box)) return {FAR, -FAR};
  if (!is_bounded(box)) return {-FAR, FAR};
  if (axis == X_AXIS) return {box.x, box.x + box.width};
  if (axis == Y_AXIS) return {box.y, box.y + box.height};
  const f64 area = on_area_axis(box.width * box.height);
  return {crowd ? -FAR : area, area};  // A crowd matches detections however small they are.
}

// Builds level 0. There is one item per (node, axis).
KERNEL(index_boxes, SpatialIndex index, const f64* __restrict__ boxes, const u8* __restrict__ flags, void* level) {
  FOR_EACH(item) {
    const i64 first = item / NODE_AXES * NODE_CHILDREN;
    const auto interval_of = [&](i64 child) {
      const i32 gt = gt_at(index, first + child);
      return interval_of_box(box_at(boxes, gt), flags[gt] & IOU_OVER_DETECTION, item % NODE_AXES);
    };
    make_axis(minimum<i64>(NODE_CHILDREN, index.count - first), interval_of, ((NodeAxis*)level)[item]);
  }
}

// Builds any higher level from the `count` nodes of the level below. There is one item per (node, axis).
KERNEL(index_nodes, const void* below, i64 count, void* level) {
  FOR_EACH(item) {
    const i64 first = item / NODE_AXES * NODE_CHILDREN;
    const auto interval_of = [&](i64 child) {
      return ((const IndexNode*)below)[first + child].axes[item % NODE_AXES].covered;
    };
    make_axis(minimum<i64>(NODE_CHILDREN, count - first), interval_of, ((NodeAxis*)level)[item]);
  }
}
