// Lists the pairs of a detection and a GT whose similarity is costly enough to be a work item of its own.
//
// A kernel that lists pairs is launched twice: without `offsets` to count each row's pairs, and with them to write
// them.
#pragma once
#include "common/cells.cuh"

struct PairList {
  const i32* order;             // [N] each ranked row's position among the detections as given
  const i32* span_first;        // [N] the positions of the spatial index among which its GTs lie
  const i32* span_length;       // [N]
  i32* counts;                  // [N] written by the first launch
  OPTIONAL const i64* offsets;  // [N + 1] each row's first pair
  OPTIONAL i32* detection;      // [P] written by the second launch, as is the next
  OPTIONAL i32* gt;             // [P]
};

// `find(span, add)` calls `add` with each GT that the row is to be paired with.
template <typename Find>
DEVICE void list_pairs(const PairList& list, i64 row, Find find) {
  const i32 length = list.span_length[row];
  i32 count = 0;
  if (length) {
    find(Span{list.span_first[row], list.span_first[row] + length}, [&](i32 gt) {
      if (list.offsets) {
        list.detection[list.offsets[row] + count] = list.order[row];
        list.gt[list.offsets[row] + count] = gt;
      }
      ++count;
    });
  }
  if (!list.offsets) list.counts[row] = count;
}
