// Finds the few objects that a box might match, 64 objects at a time and without reading them.
//
// An IoU of `floor` takes that fraction of the detection's width and of its height, crowd or not. So the object must
// reach that far in from each side: at 0.5, to the centre. Its area must also be within that factor of the detection's,
// though a crowd's may be larger. Each test asks whether an object's interval on some axis begins early enough and ends
// late enough. A sieve cuts the axes into bins, and holds the answers for each bin as bits.
#pragma once
#include "boxes.cuh"
#include "cells.cuh"

enum SieveSize { SIEVE_OBJECTS = 64, SIEVE_BINS = 32, SIEVE_AXES = 3, SIEVE_AXIS_WORDS = 67 };

struct SieveAxis {
  f64 lowest, highest, scale;
  u64 begun[SIEVE_BINS];       // objects that begin in this bin or an earlier one
  u64 unfinished[SIEVE_BINS];  // objects that end in this bin or a later one
};
static_assert(sizeof(SieveAxis) == 8 * SIEVE_AXIS_WORDS);

// Of SIEVE_OBJECTS consecutive objects, whatever their cells.
struct Sieve {
  SieveAxis x, y, area;
};

struct Interval {
  f64 low, high;
};

// It never falls as the coordinate rises, so a sieve loses no object to rounding.
DEVICE int bin_of(const SieveAxis& axis, f64 coordinate) {
  return (int)((smaller(larger(coordinate, axis.lowest), axis.highest) - axis.lowest) * axis.scale);
}

DEVICE u64 passing(const SieveAxis& axis, Interval needed) {
  return axis.begun[bin_of(axis, needed.high)] & axis.unfinished[bin_of(axis, needed.low)];
}

// The bits of a positive number rise with it, about as its logarithm does.
DEVICE f64 on_area_axis(f64 area) { return (f64)(i64)bits_of(area); }

// Whether rounding moves the box's IoUs by far less than `SIEVE_MARGIN`. Other boxes pass every sieve.
DEVICE bool is_ordinary(const Box& box) {
  return (box.width > 1e-9 * fabs(box.x) + 1e-100) & (box.height > 1e-9 * fabs(box.y) + 1e-100) &
         (box.width + box.height < 1e100);
}
const f64 SIEVE_MARGIN = 1e-3;

// Calls `visit`, in order, with every object of the span whose IoU with the box is at least `floor`, and a few others.
// A floor above 0 but within the margin gives every object that overlaps the box.
template <typename Visit> DEVICE void sift(const Sieve* sieves, Span span, const Box& box, f64 floor, Visit visit) {
  const f64 share = larger(floor - SIEVE_MARGIN, 0.0), area = box.width * box.height;
  for (i64 first = span.first, end; first < span.end; first = end) {
    const i64 index = first >> 6;
    end = smaller<i64>(span.end, (index + 1) * SIEVE_OBJECTS);
    u64 objects = ~0ull >> (SIEVE_OBJECTS - (end - first)) << (first & 63);
    if (span.end - span.first > 2 && floor > 0 && is_ordinary(box)) {
      const Sieve& sieve = sieves[index];
      objects &= passing(sieve.x, {box.x + share * box.width, box.x + (1 - share) * box.width}) &
                 passing(sieve.y, {box.y + share * box.height, box.y + (1 - share) * box.height});
      if (share > 0) objects &= passing(sieve.area, {on_area_axis(area * share), on_area_axis(area / share)});
    }
    for (; objects; objects &= objects - 1) visit((i32)(index * SIEVE_OBJECTS + lowest_bit(objects)));
  }
}
