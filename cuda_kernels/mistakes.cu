// Gathers evidence of the usual mistakes in a caller's input. Nothing here changes a result.
#include "common/cells.cuh"
#include "common/given_boxes.cuh"
#include "common/grid.cuh"
#include "common/groups.cuh"

// These are ways of reading a batch. Each has two counters: the detections that it was tried on, and those that it
// made match. The last four are the two other box formats, for the detections and then for the ground truth.
enum Reading { AS_GIVEN, LABELS_PLUS_ONE, LABELS_MINUS_ONE, DETECTION_FORMATS, GROUND_TRUTH_FORMATS = 5, READINGS = 7 };

// These counters follow those of the readings.
enum Clue { SAMPLED = 14, ONLY_DETECTION_WITHIN_ONE, ONLY_GROUND_TRUTH_WITHIN_ONE, CUT_CELLS, CLUES };

const int BEST_OF_CELL = 4;     // Only the best few detections of each cell are tried.
const int MOST_COMPARED = 256;  // Each is compared with at most this much of its image's ground truth.
const f64 CLOSE_IOU = 0.75;     // Chance seldom gives this much.

// Returns the box that would have been read, had its numbers been declared in the other format.
DEVICE Box read_again(const Box& box, i64 declared, i64 other) {
  const f64 a = declared == CXCYWH ? box.x + box.width / 2 : box.x;
  const f64 b = declared == CXCYWH ? box.y + box.height / 2 : box.y;
  const f64 c = declared == XYXY ? box.x + box.width : box.width;
  const f64 d = declared == XYXY ? box.y + box.height : box.height;
  if (other == XYXY) return {a, b, c - a, d - b};
  if (other == CXCYWH) return {a - c / 2, b - d / 2, c, d};
  return {a, b, c, d};
}

DEVICE bool are_close(const Box& a, const Box& b) {
  const f64 shared = intersection(a, b);
  return shared > CLOSE_IOU * (a.width * a.height + b.width * b.height - shared) && shared > 0;
}

// Normalised boxes may reach a little beyond the image.
DEVICE bool is_within_one(const Box& box) {
  return maximum(maximum(fabs(box.x), fabs(box.y)), maximum(fabs(box.width), fabs(box.height))) <= 1.5;
}

// Each item is one of the first ranked detections. The lanes share out its image's ground truth.
GROUP_KERNEL(try_other_readings, const i32* __restrict__ order, const i32* __restrict__ rank,  // These two are ranked.
             const i32* __restrict__ image, const i32* __restrict__ category, const f64* __restrict__ box,
             GroundTruth ground_truth, i64 use_cats, i64 detection_format, i64 ground_truth_format,
             u32* __restrict__ counts) {  // [CLUES]
  CellFinder finder;
  FOR_EACH_GROUP(row) {
    if (rank[row] >= BEST_OF_CELL) continue;
    const i32 given = order[row];
    const Box detection = box_at(box, given);
    const Span span = finder.in_image(ground_truth, image[given]);
    if (span.first == span.end || detection.width == 0 || detection.height == 0) continue;
    u32 tried = 0;
    u32 found = 0;
    bool all_within_one = true;
    const auto note = [&](i64 reading, const Box& a, const Box& b) {
      tried |= 1u << reading;
      found |= (u32)are_close(a, b) << reading;
    };
    for (i32 index = span.first + lane(); index < minimum(span.end, span.first + MOST_COMPARED); index += LANES) {
      const Box truth = box_at(ground_truth.box, index);
      const i64 step = use_cats ? (i64)ground_truth.category[index] - category[given] : 0;
      all_within_one = all_within_one && is_within_one(truth);
      if (step == 1 || step == -1) note(step == 1 ? LABELS_PLUS_ONE : LABELS_MINUS_ONE, detection, truth);
      if (step != 0) continue;
      note(AS_GIVEN, detection, truth);
      for (i64 other = 0; other < 2; ++other) {
        note(DETECTION_FORMATS + other, read_again(detection, detection_format, (detection_format + 1 + other) % 3),
             truth);
        note(GROUND_TRUTH_FORMATS + other, detection,
             read_again(truth, ground_truth_format, (ground_truth_format + 1 + other) % 3));
      }
    }
    tried = group_or(tried);
    found = group_or(found);
    all_within_one = !ballot(!all_within_one);
    if (lane() != 0) continue;
    for (; tried; tried &= tried - 1) atomic_add(&counts[2 * lowest_bit(tried)], 1u);
    for (; found; found &= found - 1) atomic_add(&counts[2 * lowest_bit(found) + 1], 1u);
    atomic_add(&counts[SAMPLED], 1u);
    if (is_within_one(detection) != all_within_one)
      atomic_add(&counts[all_within_one ? ONLY_GROUND_TRUTH_WITHIN_ONE : ONLY_DETECTION_WITHIN_ONE], 1u);
  }
}

// Counts the cells in which the cap cuts detections off although there is more ground truth than the cap admits.
// A cell with more detections than the cap holds a multiple of the cap among its rows, and each item is such a row.
KERNEL(count_cut_cells, const i32* __restrict__ image, const i32* __restrict__ category, const i32* __restrict__ rank,
       i64 rows, GroundTruth ground_truth, i64 use_cats, i64 cap, u32* __restrict__ counts) {
  CellFinder finder;
  FOR_EACH(item) {
    const i64 row = item * cap;
    const i64 first_cut = row - rank[row] + cap;
    if (rank[row] >= cap || first_cut >= rows || rank[first_cut] != cap) continue;
    const Span cell = finder.find(ground_truth, use_cats, image[row], category[row]);
    if (cell.end - cell.first > cap) atomic_add(&counts[CUT_CELLS], 1u);
  }
}
