// LVIS' federated rules, applied to a batch before it is ranked.
#include "cells.cuh"

// `order` lists the rows by image and descending score. `judged` has one entry for each cell in which the category is
// known to be present or absent, flagged if not all of its objects are labelled.
KERNEL(federate, const i32* __restrict__ order, const i32* __restrict__ image, const i32* __restrict__ category,
       const f64* __restrict__ area, Objects judged,
       i64 cap,        // per image, over all categories and before any other rule
       i64 set_aside,  // the category of detections that are not scored
       i32* __restrict__ scored_category,
       f64* __restrict__ unmatched_area) {  // NaN, which is in no range, where a miss is not held against the detection
  CellFinder finder;
  FOR_EACH(at) {
    const i32 row = order[at];
    const bool within_cap = at < cap || image[order[at - cap]] != image[row];
    Span cell = {0, 0};
    if (image[row] >= 0 && within_cap && area[row] > 0) cell = finder.in_cell(judged, image[row], category[row]);
    const bool scored = cell.first < cell.end;
    scored_category[row] = scored ? category[row] : set_aside;
    unmatched_area[row] = scored && !judged.flags[cell.first] ? area[row] : not_a_number();
  }
}
