// Builds the sieves of sieve.cuh.
#include "grid.cuh"
#include "sieve.cuh"

DEVICE Interval interval_of(const Box& box, i64 axis) {
  if (axis == 0) return {box.x, box.x + box.width};
  if (axis == 1) return {box.y, box.y + box.height};
  return {on_area_axis(box.width * box.height), on_area_axis(box.width * box.height)};
}

// One item per (sieve, axis).
KERNEL(make_sieves, const f64* __restrict__ boxes, const u8* __restrict__ flags, i64 objects, void* sieves) {
  FOR_EACH(item) {
    const i64 which = item % SIEVE_AXES, first = item / SIEVE_AXES * SIEVE_OBJECTS;
    const i64 end = smaller<i64>(first + SIEVE_OBJECTS, objects);
    SieveAxis axis = {1e300, -1e300};
    for (i64 object = first; object < end; ++object) {
      if (!is_ordinary(box_at(boxes, object))) continue;
      const Interval interval = interval_of(box_at(boxes, object), which);
      axis.lowest = smaller(axis.lowest, interval.low), axis.highest = larger(axis.highest, interval.high);
    }
    if (axis.lowest < axis.highest) axis.scale = (SIEVE_BINS - 0.5) / (axis.highest - axis.lowest);
    for (i64 object = first; object < end; ++object) {
      const bool ordinary = is_ordinary(box_at(boxes, object)), any_area = which == 2 && flags[object] & CROWD;
      const Interval interval = interval_of(box_at(boxes, object), which);
      axis.begun[ordinary && !any_area ? bin_of(axis, interval.low) : 0] |= 1ull << (object - first);
      axis.unfinished[ordinary ? bin_of(axis, interval.high) : SIEVE_BINS - 1] |= 1ull << (object - first);
    }
    for (int bin = 1; bin < SIEVE_BINS; ++bin) {
      axis.begun[bin] |= axis.begun[bin - 1];
      axis.unfinished[SIEVE_BINS - 1 - bin] |= axis.unfinished[SIEVE_BINS - bin];
    }
    ((SieveAxis*)sieves)[item] = axis;
  }
}
