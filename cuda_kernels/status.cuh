// The few words that an intake reports to the host. They start at zero.
#pragma once
#include "prelude.cuh"

enum StatusWord { FIRST_FAULT, NEW_IMAGES, REPEATED_IMAGES, DROPPED_ROWS, WIDE_SCORES, STATUS_WORDS };

// Faults of a slot come first: its rows are not looked at.
enum Fault {
  UNKNOWN_IMAGE,
  REPEATED_IMAGE,
  BAD_COUNT,
  UNKNOWN_CATEGORY,
  BAD_SCORE,
  BAD_AREA,
  BAD_BOX,
  NEGATIVE_BOX,
  BAD_KEYPOINTS,
  BAD_RLE_TEXT,
  BAD_RLE_SUM,
  NAN_PIXEL,
  PIXEL_OUT_OF_RANGE
};

// The earliest record wins, whichever thread finds it.
DEVICE void report_fault(u64* status, i64 record, Fault fault) {
  atomic_max(&status[FIRST_FAULT], ~((u64)(fault > BAD_COUNT) << 62 | (u64)record << 8 | fault));
}

DEVICE void report_count(u64* status, StatusWord word, u64 count) {
  if (count) atomic_add(&status[word], count);
}
