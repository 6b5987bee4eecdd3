// Copies and checks a batch's ids, scores, facts and boxes. Other geometries have kernels of their own.
//
// A row that is left out (padding, not selected, a repeat) gets image -1.
#include "common/cells.cuh"
#include "common/given_boxes.cuh"
#include "common/ids.cuh"
#include "common/layout.cuh"
#include "common/status.cuh"
#include "common/stored.cuh"

// Who named each image. Every slot ever given has a ticket, counting up; an image belongs to its lowest.
struct Claims {
  u64* owner;        // [I] the complement of the lowest ticket, or 0 if there is none
  u64* last_batch;   // [I] first ticket of the latest batch to name the image
  i64 first_ticket;  // This batch's tickets start here, at 1 or more.
};

KERNEL(claim_images, Column ids, IdMap images, Claims claims,
       i64 slot_is_image,  // If so, an id may not come twice even within the batch.
       i64 keep_first,     // If so, repeats are dropped and not refused.
       i32* __restrict__ slot_image, Status* __restrict__ status) {
  const u64 first_ticket = claims.first_ticket;
  u64 new_images = 0;
  u64 repeats = 0;
  i64 previous_id = 0;
  i64 image = REFUSE;
  FOR_EACH(slot) {
    i64 id;
    if (!read_integer(ids, slot, &id)) {
      image = REFUSE;
    } else if (slot_is_image || image == REFUSE || id != previous_id) {
      previous_id = id;
      image = look_up(images, id);
      // A GPU thread does not see a run of equal ids, so it looks back. Only the first slot of a run claims its image.
      i64 neighbour = 0;
      if (image < REFUSE && !slot_is_image && slot && read_integer(ids, slot - 1, &neighbour) && neighbour == id) {
        if (~atomic_load(&claims.owner[image]) < first_ticket) image = DROP;
      } else if (image < REFUSE) {
        const bool first_in_batch = atomic_max(&claims.last_batch[image], first_ticket) < first_ticket;
        const u64 rival = ~atomic_max(&claims.owner[image], ~(first_ticket + slot));
        const bool given_earlier = rival < first_ticket;
        const bool repeat = slot_is_image ? rival != ~0ull : given_earlier;
        // Of two slots that name one image the later is the repeat, whichever of their threads comes first.
        if (repeat && !keep_first)
          report_fault(status, maximum(rival, first_ticket + slot) - first_ticket, REPEATED_IMAGE);
        repeats += repeat && (slot_is_image || first_in_batch);
        new_images += first_in_batch && !given_earlier;
        if (given_earlier) image = DROP;
      }
    }
    if (image == REFUSE) report_fault(status, slot, UNKNOWN_IMAGE);
    slot_image[slot] = image < REFUSE ? image : -1;
    // A CPU thread has consecutive slots, and goes through the rest of a run at once.
    if (LANES == 1 && ids.type == INT64 && !slot_is_image && image < REFUSE) {
      const Column plain = ids;
      while (slot + 1 < ITEMS_END && load<i64>(address_of(plain, slot + 1)) == id) slot_image[++slot] = image;
    }
  }
  report_count(status->new_images, new_images);
  report_count(status->repeated_images, repeats);
}

// Of an image that one batch gives twice, keeps the first slot.
KERNEL(drop_later_copies, Claims claims, i32* __restrict__ slot_image) {
  FOR_EACH(slot) {
    const i32 image = slot_image[slot];
    if (image >= 0 && ~claims.owner[image] != (u64)(claims.first_ticket + slot)) slot_image[slot] = -1;
  }
}

// Undoes the claims of an earlier batch that had the same first ticket, and so must have failed.
KERNEL(release_images, Claims claims) {
  FOR_EACH(image) {
    if (~claims.owner[image] >= (u64)claims.first_ticket) claims.owner[image] = 0;
    claims.last_batch[image] = 0;
  }
}

// Gives up the claims of a batch that has a fault, so that later ones may name its images before the host knows.
KERNEL(release_if_faulty, const Status* status,  // The first is the detections', and any other names images.
       i64 statuses, i64 allow_non_finite, Claims claims, const i32* __restrict__ slot_image) {
  u64 fault = allow_non_finite ? 0 : status[0].first_non_finite;
#pragma unroll 1
  for (i64 side = 0; side < statuses; ++side) fault |= status[side].first_fault;
  FOR_EACH(slot)
    if (fault && slot_image[slot] >= 0) atomic_exchange(&claims.owner[slot_image[slot]], 0ull);
}

KERNEL(leave_rows_out, i32* __restrict__ image) {
  FOR_EACH(row) image[row] = -1;
}

struct Labels : Layout {
  const i32* slot_image;  // [slots]; for flat columns it may be `image` itself
  Column category_ids;
  IdMap categories;
};

// An intake writes the first two columns, and whichever others its kernel is for.
struct Written {
  i32* image;
  i32* category;
  OPTIONAL f64* score;
  OPTIONAL u8* facts;
  OPTIONAL f64* box;  // [N, 4] xywh
  OPTIONAL f64* area;
};

// Writes a row's image and category, and says whether the row is kept. `slot` remembers the last row's.
DEVICE bool label_row(const Labels& labels, i64 row, i64& slot, const Written& out, i64 out_row, Status* status) {
  slot = slot_of(labels, row, slot);
  if (labels.counts.data && rows_in_use(labels, slot) < 0) report_fault(status, slot, BAD_COUNT);
  const bool in_use = is_in_use(labels, row, slot);

  const i32 image = labels.slot_image[slot];
  i64 id = 0;
  i64 category = DROP;
  if (in_use && image >= 0)
    category = read_integer(labels.category_ids, row, &id) ? look_up(labels.categories, id) : REFUSE;
  if (category == REFUSE) report_fault(status, row, UNKNOWN_CATEGORY);
  const bool kept = category < REFUSE;
  out.image[out_row] = kept ? image : -1;
  out.category[out_row] = kept ? category : 0;
  return kept;
}

// Whether a column is given in this number type, with evenly spaced rows. `as_plain` says the same in constants.
DEVICE bool is_plain(const Column& column, i64 type) { return column.data && column.type == type && !column.width; }
DEVICE Column as_plain(const Column& column, i64 type) {
  return {column.data, type, 0, 0, column.row_stride, column.part_stride};
}

// What a thread carries from one detection to the next.
struct Taken {
  i64 slot = 0;
  u64 dropped = 0;
  u64 low_bits = 0;  // those of the scores that a 35-bit sort key would lose
};

DEVICE void take_detection(const Labels& labels, const Column& scores, const BoxInput& boxes, i64 row,
                           const Written& out, i64 out_row, Taken& taken, Status* status) {
  const bool kept = label_row(labels, row, taken.slot, out, out_row, status);
  const f64 score = kept ? read_number(scores, row) : 0;
  out.score[out_row] = score;
  if (!is_finite(score)) report_fault(status, row, BAD_SCORE);
  if (boxes.column.data) take_box(boxes, row, kept, out.box + 4 * out_row, out.area + out_row, status);
  taken.low_bits |= bits_of(score) << 35;
  taken.dropped += !kept;
}

// In this kernel and the next two, the batch's rows are written to `out` from row `first` on.
KERNEL(intake_detections, Labels labels, Column scores, BoxInput boxes, Written out, i64 first, Status* status) {
  Taken taken;
  // The usual output of a model is read with constants, which spares the CPU a dozen branches for each row.
  if (LANES == 1 && is_plain(labels.category_ids, INT64) && is_plain(scores, FLOAT32) &&
      is_plain(boxes.column, FLOAT32) && !labels.counts.data && !labels.valid.data) {
    const Layout layout = {labels.slots, labels.width, labels.offsets, {}, {}};
    const Labels plain_labels = {layout, labels.slot_image, as_plain(labels.category_ids, INT64), labels.categories};
    const Column plain_scores = as_plain(scores, FLOAT32);
    const BoxInput plain_boxes = {as_plain(boxes.column, FLOAT32), boxes.format, 0, 0};
    const Written to = out;
    FOR_EACH(row) take_detection(plain_labels, plain_scores, plain_boxes, row, to, first + row, taken, status);
  } else {
    FOR_EACH(row) take_detection(labels, scores, boxes, row, out, first + row, taken, status);
  }
  report_count(status->dropped_rows, taken.dropped);
  report_notes(status, taken.low_bits ? WIDE_SCORES : 0);
}

KERNEL(intake_ground_truth, Labels labels, Column iscrowd, Column ignore,
       Column facts,  // further `Fact` bits, which only a dataset has
       BoxInput boxes, Written out, i64 first, Status* status) {
  i64 slot = 0;
  u64 dropped = 0;
  u64 notes = 0;
  FOR_EACH(row) {
    const i64 out_row = first + row;
    const bool kept = label_row(labels, row, slot, out, out_row, status);
    const auto read = [&](const Column& column) { return kept && column.data ? read_number(column, row) : 0; };
    const bool is_crowd = read(iscrowd) != 0;
    const bool has_ignore = read(ignore) != 0;
    out.facts[out_row] = (u8)read(facts) | is_crowd * IS_CROWD | has_ignore * HAS_IGNORE;
    if (boxes.column.data) notes |= take_box(boxes, row, kept, out.box + 4 * out_row, out.area + out_row, status);
    notes |= kept && !is_crowd ? NOT_CROWD | (has_ignore ? 0 : NOT_FLAGGED) : 0;
    dropped += !kept;
  }
  report_count(status->dropped_rows, dropped);
  report_notes(status, notes);
}

// Replaces the areas that were taken from the geometry with those that were given. NaN always means "not given".
KERNEL(intake_areas, Column areas,
       f64 placeholder,  // an area that means "not given" too
       f64 share,        // Without an area, the geometry's is multiplied by this. If it is NaN, the row is refused.
       i64 is_ground_truth, Written out, i64 first, Status* status) {
  u64 notes = 0;
  FOR_EACH(row) {
    if (out.image[first + row] < 0) continue;
    const f64 given = areas.data ? read_number(areas, row) : not_a_number();
    if (given != given || given == placeholder) {
      notes |= given == given ? MISSING_AREA | PLACEHOLDER_AREA : MISSING_AREA;
      if (is_finite(share))
        out.area[first + row] *= share;
      else
        report_fault(status, row, NO_AREA);
    } else if (is_finite(given)) {
      notes |= given == 0 ? ZERO_AREA : OTHER_AREA;
      out.area[first + row] = given;
    } else {
      report_fault(status, row, BAD_AREA);
    }
  }
  report_notes(status, is_ground_truth ? notes : 0);
}

// Takes over the faults that the CPU found in a part of the batch which it read. There is one item.
KERNEL(adopt_faults, const Status* found, Status* status) {
  FOR_EACH(only) {
    atomic_max(&status->first_fault, found->first_fault);
    atomic_max(&status->first_non_finite, found->first_non_finite);
  }
}

// The last three kernels turn each detection that has a number which is not finite into a false positive.

KERNEL(flag_non_finite, const i32* __restrict__ image, const f64* __restrict__ values,  // [N, width]
       i64 width, u8* __restrict__ flags) {                                             // [N] zeroed at first
  FOR_EACH(row) {
#pragma unroll 1
    for (i64 part = 0; part < width && image[row] >= 0; ++part) flags[row] |= !is_finite(values[row * width + part]);
  }
}

// Overwrites the flagged rows of a column whose values are 64 bits wide.
KERNEL(blank_flagged, const u8* __restrict__ flags, void* values, i64 width, f64 blank) {
  FOR_EACH(row) {
#pragma unroll 1
    for (i64 part = 0; part < width && flags[row]; ++part) ((f64*)values)[row * width + part] = blank;
  }
}

// A false positive counts only in the area ranges that hold its area, so one without a usable area gets 0.
KERNEL(demote_flagged, const u8* __restrict__ flags, f64* __restrict__ score, f64* __restrict__ area) {
  FOR_EACH(row) {
    if (!flags[row]) continue;
    if (!is_finite(score[row])) score[row] = LAST_SCORE;
    if (!is_finite(area[row]) || area[row] < 0) area[row] = 0;
  }
}
