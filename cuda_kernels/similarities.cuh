// The two sources of a ranked detection's similarity to the objects that it might match.
//
// A detection's span is a range of places: those of the spatial index for box IoU, and those of its own list of pairs
// for any other similarity. The objects at those places are in no particular order, so ties go by the objects' numbers.
//
// `similarities_of` gives something with three methods. `each(visit)` lists, in ascending order, at least those places
// of the span whose similarity reaches the floor. `object(place)` is the object there, and `to(place)` its similarity.
#pragma once
#include "grid.cuh"
#include "spatial_index.cuh"

// Box IoU is cheaper to compute again than to store.
struct BoxIous {
  const i32* order;  // [N] each ranked row's place in `boxes`
  const f64* boxes;  // [N, 4]
  SpatialIndex index;
};

struct IousOfBox {
  const SpatialIndex& index;
  const f64* object_box;
  const u8* object_flags;
  Box box;
  Span span;
  f64 floor;

  template <typename Visit> DEVICE void each(Visit visit) const { search_by_iou(index, span, box, floor, visit); }
  DEVICE i32 object(i32 place) const { return object_at(index, place); }
  DEVICE f64 to(i32 place) const {
    return box_iou(box, box_at(object_box, object(place)), object_flags[object(place)] & CROWD);
  }
};

DEVICE IousOfBox similarities_of(const BoxIous& ious, const Objects& objects, i64 row, Span span, f64 floor) {
  return {ious.index, objects.box, objects.flags, box_at(ious.boxes, ious.order[row]), span, floor};
}

// Any other similarity is measured first, for every listed pair of a detection and an object.
struct Pairs {
  const i32* first;       // [N] the place of each row's first pair
  const i64* offsets;     // [N + 1] each row's first pair
  const i32* object;      // [P], or null if each pair's place is the number of its object
  const f64* similarity;  // [P]
};

struct PairsOfRow {
  const i32* pair_object;
  const f64* similarity;
  i64 offset;  // from a place to its pair
  Span span;
  f64 floor;

  template <typename Visit> DEVICE void each(Visit visit) const {
    for (i32 place = span.first; place < span.end; ++place)
      if (to(place) >= floor) visit(place);
  }
  DEVICE i32 object(i32 place) const { return pair_object ? pair_object[offset + place] : place; }
  DEVICE f64 to(i32 place) const { return similarity[offset + place]; }
};

DEVICE PairsOfRow similarities_of(const Pairs& pairs, const Objects&, i64 row, Span span, f64 floor) {
  const i64 offset = pairs.offsets[row] - pairs.first[row];
  while (span.first < span.end && pairs.similarity[offset + span.first] < floor) ++span.first;
  while (span.first < span.end && pairs.similarity[offset + span.end - 1] < floor) --span.end;
  return {pairs.object, pairs.similarity, offset, span, floor};
}
