// Builds the spatial index that spatial_index.cuh describes: first its order, and then its nodes, level by level.
#include "grid.cuh"
#include "spatial_index.cuh"

const int CURVE_BITS = 31;  // per coordinate
const f64 FAR = 1e300;      // an interval that ends here has no end

// A box that is empty or has no bounds counts as lying at the origin.
DEVICE Box centre_of(const Box& box) {
  if (is_empty(box) || !is_bounded(box)) return {};
  return {box.x + 0.5 * box.width, box.y + 0.5 * box.height};
}

// One item per object. It finds the object's cell, and how far a crowded cell's boxes lie from the origin.
KERNEL(measure_cells, Objects objects, const f64* __restrict__ boxes, i64 use_cats,
       i32* __restrict__ cell_first,  // [G] the first object of each object's cell
       u64* __restrict__ radius) {    // [G] zeroed: at a crowded cell's first object, the bits of its largest coordinate
  CellFinder finder;
  FOR_EACH(object) {
    const i32 image = objects.image[object];
    const Span cell = use_cats ? finder.in_cell(objects, image, objects.category[object]) : finder.in_image(objects, image);
    cell_first[object] = cell.first;
    if (cell.end - cell.first <= FEW_OBJECTS) continue;
    const Box centre = centre_of(box_at(boxes, object));
    const u64 bits = bits_of(larger(fabs(centre.x), fabs(centre.y)));  // which order as the numbers do
    if (bits > atomic_load(&radius[cell.first])) atomic_max(&radius[cell.first], bits);
  }
}

// How far along a Hilbert curve a point lies. Any stretch of that curve stays within a compact region.
DEVICE u64 hilbert_distance(u32 x, u32 y) {
  u64 distance = 0;
  for (int bit = CURVE_BITS - 1; bit >= 0; --bit) {
    const u32 right = x >> bit & 1;
    const u32 lower = y >> bit & 1;
    distance = distance << 2 | (3 * right ^ lower);
    // The curve runs through an upper quarter mirrored on a diagonal: the main one on the left, the other on the right.
    const u32 mirror = choose<u32>(!lower, x ^ y ^ -right, 0);
    x ^= mirror;
    y ^= mirror;
  }
  return distance;
}

// One item per object. It gives the two halves of a sort key, which is 0 throughout a cell that is not crowded.
KERNEL(place_on_curve, const f64* __restrict__ boxes, const i32* __restrict__ cell_first, const u64* __restrict__ radius,
       i32* __restrict__ major, i32* __restrict__ minor) {  // [G]
  const u32 last = (1u << CURVE_BITS) - 1;
  FOR_EACH(object) {
    const f64 largest = from_bits(radius[cell_first[object]]);
    u64 distance = 0;
    if (largest > 0) {
      const Box centre = centre_of(box_at(boxes, object));
      distance = hilbert_distance((centre.x / largest + 1) * (0.5 * last), (centre.y / largest + 1) * (0.5 * last));
    }
    major[object] = distance >> CURVE_BITS;
    minor[object] = distance & last;
  }
}

// A child whose interval ends before it begins is wanted by no search.
template <typename IntervalOf> DEVICE void make_axis(i64 children, IntervalOf interval_of, NodeAxis& result) {
  NodeAxis axis = {{FAR, -FAR}};
  Interval ends = {FAR, -FAR};  // those that are not far, so that an interval without an end makes no bin wider
  for (i64 child = 0; child < children; ++child) {
    const Interval interval = interval_of(child);
    axis.covered = {smaller(axis.covered.low, interval.low), larger(axis.covered.high, interval.high)};
    if (interval.low > -FAR) ends.low = smaller(ends.low, interval.low);
    if (interval.high < FAR) ends.high = larger(ends.high, interval.high);
  }
  if (ends.high - ends.low > 1 / FAR) {
    // The two outer bins stay empty, so that a search beside the node finds nothing in it.
    const f64 padding = (ends.high - ends.low) * (1.01 / (AXIS_BINS - 3));
    axis.binned = {ends.low - padding, ends.high + padding};
    axis.scale = (AXIS_BINS - 0.95) / (axis.binned.high - axis.binned.low);
  }
  for (i64 child = 0; child < children; ++child) {
    const Interval interval = interval_of(child);
    if (interval.low > interval.high) continue;
    axis.begun[bin_of(axis, interval.low)] |= 1ull << child;
    axis.unfinished[bin_of(axis, interval.high)] |= 1ull << child;
  }
  for (int bin = 1; bin < AXIS_BINS; ++bin) {
    axis.begun[bin] |= axis.begun[bin - 1];
    axis.unfinished[AXIS_BINS - 1 - bin] |= axis.unfinished[AXIS_BINS - bin];
  }
  result = axis;
}

DEVICE Interval interval_of_box(const Box& box, bool crowd, i64 axis) {
  if (is_empty(box)) return {FAR, -FAR};
  if (!is_bounded(box)) return {-FAR, FAR};
  if (axis == X_AXIS) return {box.x, box.x + box.width};
  if (axis == Y_AXIS) return {box.y, box.y + box.height};
  const f64 area = on_area_axis(box.width * box.height);
  return {crowd ? -FAR : area, area};  // a crowd matches detections however small they are
}

// Level 0. One item per (node, axis).
KERNEL(index_boxes, SpatialIndex index, const f64* __restrict__ boxes, const u8* __restrict__ flags, void* level) {
  FOR_EACH(item) {
    const i64 first = item / NODE_AXES * NODE_CHILDREN;
    const auto interval_of = [&](i64 child) {
      const i32 object = object_at(index, first + child);
      return interval_of_box(box_at(boxes, object), flags[object] & CROWD, item % NODE_AXES);
    };
    make_axis(smaller<i64>(NODE_CHILDREN, index.places - first), interval_of, ((NodeAxis*)level)[item]);
  }
}

// Any higher level, from the `count` nodes of the level below. One item per (node, axis).
KERNEL(index_nodes, const void* below, i64 count, void* level) {
  FOR_EACH(item) {
    const i64 first = item / NODE_AXES * NODE_CHILDREN;
    const auto interval_of = [&](i64 child) { return ((const IndexNode*)below)[first + child].axes[item % NODE_AXES].covered; };
    make_axis(smaller<i64>(NODE_CHILDREN, count - first), interval_of, ((NodeAxis*)level)[item]);
  }
}
