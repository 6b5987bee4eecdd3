// The columns that every stored detection has. state/schema.py describes them.
#pragma once
#include "prelude.cuh"

struct Stored {
  const i32* image;
  const i32* category;
  const f64* score;
  const i32* rank;
  const u16* size;
  const u8* matched;
  const u8* ignored;
};
