// Says why each detection of a batch is no true positive, from its similarity to the objects of every class.
#include "cells.cuh"
#include "diagnosis.cuh"
#include "outcomes.cuh"

// A matched batch, seen again by image and descending score.
struct Suspects {
  const i32* row;         // [N] the ranked row at each place
  const i32* category;    // [N] by ranked row, as are the next three
  const i32* rank;
  const u8* matched;
  const u8* ignored;
  i64 cap;
  i64 set_aside;          // LVIS' category for detections that are not scored
  const i32* span_first;  // [N] by place, over all of the image's objects
  i32* span_length;
};

DEVICE bool is_suspect(const Suspects& suspects, i32 row) {
  return suspects.rank[row] < suspects.cap && suspects.category[row] != suspects.set_aside;
}

KERNEL(empty_unscored_spans, Suspects suspects) {
  FOR_EACH(at) if (!is_suspect(suspects, suspects.row[at])) suspects.span_length[at] = 0;
}

struct Evidence {
  const i64* offsets;     // [N + 1] each place's first pair
  const f64* similarity;  // [P]
  const i32* partner;     // [N] by place, from matching without regard to class
  const u64* taken;       // [G, W] from matching within classes
  const i64* object_id;   // [G] ascending in the order given
  i64 lane;
  f64 foreground;
  f64 background;
};

// By ranked row. A category column repeats the detection's own where there is no object to name.
struct Diagnoses {
  u8* diagnosis;
  i32* blamed_category;  // of the object that a wrong-class error is about
  i32* paired_category;
};

// The tests come in TIDE's order, and the object given first wins equal similarity.
KERNEL(diagnose_detections, Suspects suspects, Evidence evidence, Objects objects, Grid grid, Diagnoses out,
       i32* __restrict__ wanted,       // [N] by place: the free object that a fix would find, or -1
       u64* __restrict__ first_claim) {  // [G] zeroed: the complement of the first place that wants the object
  FOR_EACH(at) {
    const i32 row = suspects.row[at], category = suspects.category[row], first = suspects.span_first[at];
    const i64 lane = evidence.lane;
    const bool found =
        flag_in_lane(grid, suspects.matched, row, lane) && !flag_in_lane(grid, suspects.ignored, row, lane);
    u8 diagnosis = NO_ERROR;
    i32 blamed = -1;
    if (is_suspect(suspects, row) && !found) {
      i32 own = -1, other = -1;
      f64 own_value = -1, other_value = -1;
      for (i32 object = first; object < first + suspects.span_length[at]; ++object) {
        const f64 value = evidence.similarity[evidence.offsets[at] + (object - first)];
        if (value < evidence.background || !size_in_lane(grid, objects.size[object], lane)) continue;
        if (objects.category[object] == category) {
          if (value > own_value) own = object, own_value = value;
        } else if (value > other_value ||
                   (value == other_value && evidence.object_id[object] < evidence.object_id[other])) {
          other = object, other_value = value;
        }
      }
      if (own >= 0 && own_value <= evidence.foreground) diagnosis = WRONG_PLACE, blamed = own;
      else if (other_value >= evidence.foreground) diagnosis = WRONG_CLASS, blamed = other;
      else if (own >= 0) diagnosis = DUPLICATE;
      else diagnosis = other_value > evidence.background ? WRONG_BOTH : BACKGROUND;
    }
    const bool free = blamed >= 0 && !(evidence.taken[blamed * grid.words + (lane >> 6)] >> (lane & 63) & 1);
    wanted[at] = free ? blamed : -1;
    if (free) atomic_max(&first_claim[blamed], ~(u64)at);

    const i32 paired = evidence.partner[at] ? first + evidence.partner[at] - 1 : -1;
    if (paired >= 0) diagnosis |= size_in_lane(grid, objects.size[paired], lane) ? PAIRED : ABSORBED;
    out.diagnosis[row] = diagnosis;
    out.blamed_category[row] = blamed >= 0 ? objects.category[blamed] : category;
    out.paired_category[row] = paired >= 0 ? objects.category[paired] : category;
  }
}

KERNEL(mark_fixable, const i32* __restrict__ row, const i32* __restrict__ wanted, const u64* __restrict__ first_claim,
       u8* __restrict__ diagnosis) {
  FOR_EACH(at) if (wanted[at] >= 0 && first_claim[wanted[at]] == ~(u64)at) diagnosis[row[at]] |= FIXABLE;
}
