// Copies and checks a batch's ids, scores and flags. Its geometry has kernels of its own.
//
// A slot is one entry of `image_ids`: a row of flat columns, or an image of a padded or ragged batch.
// A row that is left out (padding, not selected, a repeat) gets image -1.
#include "grid.cuh"
#include "ids.cuh"
#include "status.cuh"

struct Layout {
  i64 slots;
  i64 width;           // rows per slot: 1 for flat columns, N for [B, N]; unused with `offsets`
  const i64* offsets;  // [slots + 1] first rows of a ragged batch, or null
  Column counts;       // [slots] rows in use in a padded batch
  Column valid;        // [slots * width]
};

// Who named each image. Every slot ever given has a ticket, counting up; an image belongs to its lowest.
struct Claims {
  u64* owner;        // [I] lowest ticket, all ones if none
  u64* last_batch;   // [I] first ticket of the latest batch to name the image
  i64 first_ticket;  // of this batch; at least 1
};

KERNEL(claim_images, Column ids, IdMap images, Claims claims,
       i64 slot_is_image,  // so that an id may not come twice even within the batch
       i64 keep_first,     // drop repeats instead of refusing them
       i32* __restrict__ slot_image, u64* __restrict__ status) {
  const u64 first_ticket = claims.first_ticket;
  u64 new_images = 0, repeats = 0;
  i64 previous_id = 0, image = REFUSE;
  FOR_EACH(slot) {
    i64 id;
    if (!read_integer(ids, slot, &id)) {
      image = REFUSE;
    } else if (slot_is_image || image == REFUSE || id != previous_id) {
      previous_id = id;
      image = look_up(images, id);
      if (image < REFUSE) {
        const bool first_in_batch = atomic_max(&claims.last_batch[image], first_ticket) < first_ticket;
        const u64 rival = atomic_min(&claims.owner[image], first_ticket + slot);
        const bool given_earlier = rival < first_ticket;
        const bool repeat = slot_is_image ? rival != ~0ull : given_earlier;
        // Of two slots that name one image the later is the repeat, whichever of their threads comes first.
        if (repeat && !keep_first) report_fault(status, larger(rival, first_ticket + slot) - first_ticket, REPEATED_IMAGE);
        repeats += repeat && (slot_is_image || first_in_batch);
        new_images += first_in_batch && !given_earlier;
        if (given_earlier) image = DROP;
      }
    }
    if (image == REFUSE) report_fault(status, slot, UNKNOWN_IMAGE);
    slot_image[slot] = image < REFUSE ? image : -1;
  }
  report_count(status, NEW_IMAGES, new_images);
  report_count(status, REPEATED_IMAGES, repeats);
}

// Of an image that one batch gives twice, keeps the first slot.
KERNEL(drop_later_copies, Claims claims, i32* __restrict__ slot_image) {
  FOR_EACH(slot) {
    const i32 image = slot_image[slot];
    if (image >= 0 && claims.owner[image] != (u64)(claims.first_ticket + slot)) slot_image[slot] = -1;
  }
}

// Undoes the claims of an earlier batch that had the same first ticket, and so must have failed.
KERNEL(release_images, Claims claims) {
  FOR_EACH(image) {
    if (claims.owner[image] >= (u64)claims.first_ticket) claims.owner[image] = ~0ull;
    claims.last_batch[image] = 0;
  }
}

struct Labels : Layout {
  const i32* slot_image;  // [slots]; for flat columns it may be `image` itself
  Column category_ids;
  IdMap categories;
  i32* image;     // out
  i32* category;  // out
  i64 first;      // where the batch's first row goes, in these and in a kernel's other outputs
};

// Writes a row's image and category, and says whether the row is kept. `slot` remembers the last row's.
DEVICE bool label_row(const Labels& labels, i64 row, i64& slot, u64* status) {
  const Layout& layout = labels;
  bool in_use = true;
  if (layout.offsets) {
    if (row >= layout.offsets[slot + 1])
      slot = first_not(slot + 1, layout.slots, [&](i64 index) { return layout.offsets[index + 1] <= row; });
  } else if (layout.width == 1) {
    slot = row;
  } else if (row >= (slot + 1) * layout.width) {
    slot = row / layout.width;
  }
  if (layout.counts.data) {
    i64 count = 0;
    if (!read_integer(layout.counts, slot, &count) || count < 0 || count > layout.width)
      report_fault(status, slot, BAD_COUNT);
    in_use = row - slot * layout.width < count;
  }
  if (layout.valid.data) in_use = in_use && read_number(layout.valid, row) != 0;

  const i32 image = labels.slot_image[slot];
  i64 id, category = DROP;
  if (in_use && image >= 0) category = read_integer(labels.category_ids, row, &id) ? look_up(labels.categories, id) : REFUSE;
  if (category == REFUSE) report_fault(status, row, UNKNOWN_CATEGORY);
  const bool kept = category < REFUSE;
  labels.image[labels.first + row] = kept ? image : -1;
  labels.category[labels.first + row] = kept ? category : 0;
  return kept;
}

KERNEL(intake_detections, Labels labels, Column scores, f64* __restrict__ score, u64* __restrict__ status) {
  i64 slot = 0;
  u64 dropped = 0, low_bits = 0;
  FOR_EACH(row) {
    const bool kept = label_row(labels, row, slot, status);
    const f64 value = score[labels.first + row] = kept ? read_number(scores, row) : 0;
    if (!is_finite(value)) report_fault(status, row, BAD_SCORE);
    low_bits |= bits_of(value) << 35;  // what a 35-bit sort key would lose
    dropped += !kept;
  }
  report_count(status, DROPPED_ROWS, dropped);
  report_notes(status, low_bits ? WIDE_SCORES : 0);
}

KERNEL(intake_objects, Labels labels, Column iscrowd, Column ignore, u8* __restrict__ flags, u64* __restrict__ status) {
  i64 slot = 0;
  u64 dropped = 0;
  u64 notes = 0;
  FOR_EACH(row) {
    const bool kept = label_row(labels, row, slot, status);
    const bool crowd = kept && iscrowd.data && read_number(iscrowd, row) != 0;
    const bool ignored = kept && ignore.data && read_number(ignore, row) != 0;
    flags[labels.first + row] = (crowd ? CROWD : 0) | (crowd || ignored ? IGNORED : 0);
    dropped += !kept;
    notes |= kept && !crowd ? NOT_CROWD : 0;
  }
  report_count(status, DROPPED_ROWS, dropped);
  report_notes(status, notes);
}

// How areas that are not given are made up for. NaN always means "not given".
struct AreaRule {
  f64 placeholder;  // This value means "not given" too.
  f64 share;        // The geometry's own area is multiplied by this. If it is NaN, a missing area is refused.
};

// Replaces the areas taken from the geometry with those that were given.
KERNEL(intake_areas, Column areas, AreaRule rule, i64 first, const i32* __restrict__ image, f64* __restrict__ area,
       u64* __restrict__ status) {
  u64 notes = 0;
  FOR_EACH(row) {
    if (image[first + row] < 0) continue;
    const f64 given = areas.data ? read_number(areas, row) : not_a_number();
    if (given != given || given == rule.placeholder) {
      notes |= given == given ? MISSING_AREA | PLACEHOLDER_AREA : MISSING_AREA;
      if (is_finite(rule.share)) area[first + row] *= rule.share;
      else report_fault(status, row, NO_AREA);
    } else if (is_finite(given)) {
      notes |= given == 0 ? ZERO_AREA : OTHER_AREA;
      area[first + row] = given;
    } else {
      report_fault(status, row, BAD_AREA);
    }
  }
  report_notes(status, notes);
}

// Takes over the faults that the CPU found in a part of the batch which it read. There is one item.
KERNEL(adopt_faults, const u64* __restrict__ found, u64* __restrict__ status) {
  FOR_EACH(only) {
    atomic_max(&status[FIRST_FAULT], found[FIRST_FAULT]);
    atomic_max(&status[FIRST_NON_FINITE], found[FIRST_NON_FINITE]);
  }
}
