// The columns of detections, before matching and after it.
#pragma once
#include "common/prelude.cuh"

// The lowest float32, so that it ranks last without widening the sort's keys.
const f64 LAST_SCORE = -3.4028234663852886e38;

// A batch's detections, in the order given.
struct GivenDetections {
  const i32* image;
  const i32* category;
  const f64* score;
  const f64* area;
};

// Every stored detection has these columns. state/schema.py describes them.
struct Stored {
  const i32* image;
  const i32* category;
  const f64* score;
  const i32* rank;
  const u16* size;
  const u8* matched;
  const u8* ignored;
};
