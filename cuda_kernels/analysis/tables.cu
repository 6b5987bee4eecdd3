// Makes the per-detection and per-pair tables from the retained IoUs.
#include "common/cells.cuh"
#include "common/outcomes.cuh"

// A row's IoUs are with the GTs of its cell, in their order.
struct Retained {
  const i64* offsets;  // [N + 1] each row's first pair
  const f64* iou;      // [P]
  const i32* partner;  // [N]
  i32* first_gt;       // [N] -1 for a row without pairs
};

// A merged partial might list other GTs than its pairs stand for. Such a row is treated as having no pairs.
KERNEL(find_first_gts, Judged rows, CellIndex ground_truth, Retained retained) {
  CellFinder finder;
  FOR_EACH(row) {
    const i64 pairs = retained.offsets[row + 1] - retained.offsets[row];
    retained.first_gt[row] = -1;
    if (!pairs) continue;
    const Span cell = finder.find(ground_truth, rows.use_cats, rows.image[row], rows.category[row]);
    if (cell.end - cell.first == pairs) retained.first_gt[row] = cell.first;
  }
}

// In the kernels below there is one item per listed row. On data like COCO's most rows have no pair, and few have as
// many as a warp has lanes, so a row is one thread's work.
KERNEL(describe_detections, const i32* __restrict__ listed, const u8* __restrict__ outcome, Retained retained,
       i32* __restrict__ matched_gt,  // -1 unless the row is a true positive.
       f64* __restrict__ best_iou) {  // -1 for a row without pairs.
  FOR_EACH(position) {
    const i32 row = listed[position];
    const i32 first = retained.first_gt[row];
    const i32 partner = retained.partner[row];
    matched_gt[position] = outcome[position] == TRUE_POSITIVE && first >= 0 && partner ? first + partner - 1 : -1;
    f64 best = -1;
    for (i64 pair = retained.offsets[row]; pair < retained.offsets[row + 1]; ++pair)
      best = maximum(best, retained.iou[pair]);
    best_iou[position] = best;
  }
}

// Calls `visit(gt, iou)` for each of the row's pairs that reach the threshold.
template <typename Visit>
DEVICE void visit_close_pairs(const Retained& retained, i32 row, f64 threshold, Visit visit) {
  const i32 first = retained.first_gt[row];
  const i64 begin = retained.offsets[row];
  const i64 end = first < 0 ? begin : retained.offsets[row + 1];
  for (i64 pair = begin; pair < end; ++pair)
    if (retained.iou[pair] >= threshold) visit(first + (pair - begin), retained.iou[pair]);
}

KERNEL(count_close_pairs, const i32* __restrict__ listed, Retained retained, f64 threshold, i32* __restrict__ counts) {
  FOR_EACH(position) {
    i32 count = 0;
    visit_close_pairs(retained, listed[position], threshold, [&](i64, f64) { ++count; });
    counts[position] = count;
  }
}

KERNEL(list_close_pairs, const i32* __restrict__ listed, Retained retained, f64 threshold,
       const i64* __restrict__ before,  // the running sum of the counts
       i32* __restrict__ pair_row, i32* __restrict__ pair_gt, f64* __restrict__ pair_iou) {
  FOR_EACH(position) {
    i64 pair = before[position];
    if (pair == before[position + 1]) continue;
    visit_close_pairs(retained, listed[position], threshold, [&](i64 gt, f64 iou) {
      pair_row[pair] = listed[position];
      pair_gt[pair] = gt;
      pair_iou[pair] = iou;
      ++pair;
    });
  }
}
