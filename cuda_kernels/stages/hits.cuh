// Hits: the detections that matched in some criterion, by category and descending score. They are all that curves need.
#pragma once
#include "common/prelude.cuh"

struct Hits {
  i64 count;       // H
  f64* score;      // [H]
  u16* first_cap;  // [H] index of the lowest cap that admits the detection
  u64* found;      // [H, W] criteria where it is a true positive
  u64* flipped;    // [H, W] criteria where matching changed whether it counts: to yes if found, otherwise to no
  u32* ahead;      // [M, H, A] detections before it that would count had nothing matched
};
