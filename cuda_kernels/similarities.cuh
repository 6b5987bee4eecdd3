// The two sources of a ranked detection's similarity to the objects of its span.
//
// `similarities_of` gives something with `each(visit)`, which lists in order at least those objects whose similarity
// reaches the floor, and with `to(object)`, which is that similarity.
#pragma once
#include "given_boxes.cuh"
#include "grid.cuh"
#include "sieve.cuh"

// Box IoU is cheaper to compute again than to store.
struct BoxIous {
  const i32* order;  // [N] each ranked row's place in `boxes`
  GivenBoxes boxes;
  const void* sieves;
};

struct IousOfBox {
  const Sieve* sieves;
  const f64* object_box;
  const u8* object_flags;
  Box box;
  Span span;
  f64 floor;

  template <typename Visit> DEVICE void each(Visit visit) const { sift(sieves, span, box, floor, visit); }
  DEVICE f64 to(i32 object) const { return box_iou(box, box_at(object_box, object), object_flags[object] & CROWD); }
};

DEVICE IousOfBox similarities_of(const BoxIous& ious, const Objects& objects, i64 row, Span span, f64 floor) {
  return {(const Sieve*)ious.sieves, objects.box, objects.flags, read_box(ious.boxes, ious.order[row]), span, floor};
}

// Any other similarity is measured first, for every pair of a detection and an object of its span.
struct Pairs {
  const i32* first;       // [N] the object of each row's first pair
  const i64* offsets;     // [N + 1] each row's first pair
  const f64* similarity;  // [P]
};

struct PairsOfRow {
  const f64* similarity;
  i64 offset;  // from an object to its pair
  Span span;
  f64 floor;

  template <typename Visit> DEVICE void each(Visit visit) const {
    for (i32 object = span.first; object < span.end; ++object)
      if (to(object) >= floor) visit(object);
  }
  DEVICE f64 to(i32 object) const { return similarity[offset + object]; }
};

DEVICE PairsOfRow similarities_of(const Pairs& pairs, const Objects&, i64 row, Span span, f64 floor) {
  const i64 offset = pairs.offsets[row] - pairs.first[row];
  while (span.first < span.end && pairs.similarity[offset + span.first] < floor) ++span.first;
  while (span.first < span.end && pairs.similarity[offset + span.end - 1] < floor) --span.end;
  return {pairs.similarity, offset, span, floor};
}
