// The few words that an intake reports to the host. They start at zero.
#pragma once
#include "common/prelude.cuh"

struct Status {
  u64 first_fault;
  u64 first_non_finite;  // These faults have a word of their own, since the host may choose to let them pass.
  u64 new_images;
  u64 repeated_images;
  u64 dropped_rows;
  u64 notes;
};

// Each of these bits of `notes` says that some row of the batch is so.
enum Note {
  WIDE_SCORES = 1,       // Its score has more significant bits than a float32.
  NOT_CROWD = 2,         // This and the rest describe ground truth.
  MISSING_AREA = 4,      // Its area is NaN, -1 or absent.
  PLACEHOLDER_AREA = 8,  // Its area is -1.
  ZERO_AREA = 16,
  OTHER_AREA = 32,
  NO_CORNERS = 64,        // Its width and height could not be a second corner.
  NEAR_ORIGIN = 128,      // Its x is under a quarter of its width.
  FAR_FROM_ORIGIN = 256,  // Its x and y are over half of its width and height.
  NOT_FLAGGED = 512,      // It is no crowd, and has no `ignore` that is read.
};

// Faults of a slot come first: its rows are not looked at.
enum Fault {
  UNKNOWN_IMAGE,
  REPEATED_IMAGE,
  NO_IMAGE_SIZE,
  BAD_IMAGE_SIZE,
  BAD_COUNT,
  UNKNOWN_CATEGORY,
  NEGATIVE_BOX,
  NEGATIVE_ROTATED_BOX,
  NO_AREA,
  NO_POSE_BOX,
  BAD_RLE_TEXT,
  BAD_RLE_SUM,
  PIXEL_OUT_OF_RANGE,
  SEVERAL_PIXEL_VALUES,
  BAD_SCORE,  // From here on, the fault is a number that is not finite.
  BAD_AREA,
  BAD_BOX,
  BAD_KEYPOINTS,
  BAD_CORNERS,
  BAD_ROTATED_BOX,
  BAD_COEFFICIENTS,
  BAD_PROTOTYPES,
  NAN_PIXEL
};

// The earliest record wins, whichever thread finds it.
DEVICE void report_fault(Status* status, i64 record, Fault fault) {
  u64* const word = fault < BAD_SCORE ? &status->first_fault : &status->first_non_finite;
  atomic_max(word, ~((u64)(fault > BAD_COUNT) << 62 | (u64)record << 8 | fault));
}

DEVICE void report_notes(Status* status, u64 notes) {
  if (notes && notes & ~atomic_load(&status->notes)) atomic_or(&status->notes, notes);
}

DEVICE void report_count(u64& total, u64 count) {
  if (count) atomic_add(&total, count);
}
