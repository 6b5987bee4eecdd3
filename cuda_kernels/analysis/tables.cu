// The per-detection and per-pair tables, from the retained similarities.
#include "common/cells.cuh"
#include "common/outcomes.cuh"

// A row's similarities are to the objects of its cell, in their order.
struct Retained {
  const i64* offsets;  // [N + 1] each row's first pair
  const f64* iou;      // [P]
  const i32* partner;  // [N]
  i32* first_object;   // [N] -1 for a row without pairs
};

// A merged partial might list other objects than its pairs stand for. Such a row is treated as having no pairs.
KERNEL(find_paired_objects, Judged rows, GroundTruth objects, Retained retained) {
  CellFinder finder;
  FOR_EACH(row) {
    const i64 pairs = retained.offsets[row + 1] - retained.offsets[row];
    retained.first_object[row] = -1;
    if (!pairs) continue;
    const Span cell = rows.use_cats ? finder.in_cell(objects, rows.image[row], rows.category[row])
                                    : finder.in_image(objects, rows.image[row]);
    if (cell.end - cell.first == pairs) retained.first_object[row] = cell.first;
  }
}

// One item per listed row.
KERNEL(describe_detections, const i32* __restrict__ listed, const u8* __restrict__ outcome, Retained retained,
       i32* __restrict__ found_object,  // -1 unless the row is a true positive
       f64* __restrict__ best_iou) {    // -1 without pairs
  FOR_EACH(at) {
    const i32 row = listed[at], first = retained.first_object[row], partner = retained.partner[row];
    found_object[at] = outcome[at] == TRUE_POSITIVE && first >= 0 && partner ? first + partner - 1 : -1;
    f64 best = -1;
    for (i64 pair = retained.offsets[row]; pair < retained.offsets[row + 1]; ++pair)
      best = maximum(best, retained.iou[pair]);
    best_iou[at] = best;
  }
}

template <typename Visit>
DEVICE void visit_close_pairs(const Retained& retained, i32 row, f64 floor, Visit visit) {
  const i32 first = retained.first_object[row];
  const i64 begin = retained.offsets[row], end = first < 0 ? begin : retained.offsets[row + 1];
  for (i64 pair = begin; pair < end; ++pair)
    if (retained.iou[pair] >= floor) visit(first + (pair - begin), retained.iou[pair]);
}

KERNEL(count_close_pairs, const i32* __restrict__ listed, Retained retained, f64 floor, i32* __restrict__ counts) {
  FOR_EACH(at) {
    i32 count = 0;
    visit_close_pairs(retained, listed[at], floor, [&](i64, f64) { ++count; });
    counts[at] = count;
  }
}

KERNEL(list_close_pairs, const i32* __restrict__ listed, Retained retained, f64 floor, const i64* __restrict__ before,
       i32* __restrict__ pair_row, i32* __restrict__ pair_object, f64* __restrict__ pair_iou) {
  FOR_EACH(at) {
    i64 place = before[at];
    if (place == before[at + 1]) continue;
    visit_close_pairs(retained, listed[at], floor, [&](i64 object, f64 iou) {
      pair_row[place] = listed[at], pair_object[place] = object, pair_iou[place++] = iou;
    });
  }
}
