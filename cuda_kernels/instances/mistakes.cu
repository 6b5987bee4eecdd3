// Gathers evidence of the usual mistakes in a caller's input. Nothing here changes a result.
#include "common/cells.cuh"
#include "common/given_boxes.cuh"
#include "common/grid.cuh"
#include "common/groups.cuh"

// The first counters.
enum Clue {
  SAMPLED,      // detections on which the readings were tried
  NOT_CORNERS,  // those of them whose last two numbers could not be a second corner
  ONLY_DETECTION_WITHIN_ONE,
  ONLY_GROUND_TRUTH_WITHIN_ONE,
  CONFIDENCE_SECOND,  // detections that match if their line gave the confidence before the box
  POSES,
  INVISIBLE_POSES,
  LARGEST_CUT_CELL,  // in detections; a maximum, where the others are sums
  CLUES
};

// Ways of reading a batch. A side's other two box formats are those that follow its own in `BoxFormat`, in a circle.
enum Reading {
  AS_GIVEN,
  IDS_PLUS_ONE,
  IDS_MINUS_ONE,
  POSITIONS_FROM_ZERO,
  POSITIONS_FROM_ONE,
  DETECTION_FORMAT_1,
  DETECTION_FORMAT_2,
  GROUND_TRUTH_FORMAT_1,
  GROUND_TRUTH_FORMAT_2,
  READINGS
};

// After the clues, each reading counts the detections that it could have made match, those that it did, and those
// that it changes although they match as given.
enum Trial { TRIED, FOUND, LOST, TRIALS };

const int MOST_CONFIDENT = 8;   // At most so many detections of an image are tried.
const int MOST_RIVALS = 2048;   // Better ones are looked for so many rows to either side.
const int MOST_COMPARED = 256;  // Each is compared with at most this much of its image's ground truth.
const f64 CLOSE_IOU = 0.75;     // Chance seldom gives this much.

struct Sample {
  i64 rows;
  const i32* order;  // [rows] the given row of each ranked one
  const i32* image;  // [rows] ranked, like the next two
  const i32* rank;
  const f64* score;
  const i32* category;  // given, like the next
  const f64* box;
};

// Whether a row is among its image's best, as many as the image has GTs. The weak rest, which a validation run keeps
// by the hundred, match something under any reading. All lanes must call it.
template <typename Confidence>
DEVICE bool is_confident(const Sample& sample, i64 row, Span truth, Confidence confidence) {
  const f64 own = confidence(row);
  i32 places = minimum(truth.end - truth.first, MOST_CONFIDENT);
  for (i64 direction = -1; direction <= 1; direction += 2) {
    for (i64 distance = 1; distance <= MOST_RIVALS && places > 0; distance += LANES) {
      const i64 other = row + direction * (distance + lane());
      const bool is_rival = 0 <= other && other < sample.rows && sample.image[other] == sample.image[row];
      const bool is_better = is_rival && (direction < 0 ? confidence(other) >= own : confidence(other) > own);
      places -= count_bits(ballot(is_better));
      if (ballot(!is_rival)) break;
    }
  }
  return places > 0;
}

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

// The id of each category, and its position in the dataset's list. Without the table, both are the category's index.
struct Numbering {
  i64 count;
  OPTIONAL const i64* ids_and_positions;  // [count, 2]
};

// The readings of the labels under which a detection of category `given` means the category `meant`, as bits.
DEVICE u32 relabellings(const Numbering& numbering, i64 given, i64 meant) {
  const i64* table = numbering.ids_and_positions;
  if (table && maximum(given, meant) >= numbering.count) return 0;
  const i64 label = table ? table[2 * given] : given;
  const i64 id = table ? table[2 * meant] : meant;
  const u64 step = (u64)id - (u64)label;  // Signed ids could overflow.
  const u32 shifts = (u32)(step == 1) << IDS_PLUS_ONE | (u32)(step == ~0ull) << IDS_MINUS_ONE;
  if (!table) return shifts;
  const i64 position = table[2 * meant + 1];
  return shifts | (u32)(position == label) << POSITIONS_FROM_ZERO | (u32)(position + 1 == label) << POSITIONS_FROM_ONE;
}

// The readings of the boxes under which a detection is close to a GT of its cell, as bits. All lanes must call it.
DEVICE u32 other_formats(const Box& detection, i64 format, const GroundTruth& ground_truth, Span cell,
                         i64 true_format) {
  u32 found = 0;
  for (i64 other = 0; other < 2; ++other) {
    const Box other_detection = read_again(detection, format, (format + 1 + other) % 3);
    const i64 other_true_format = (true_format + 1 + other) % 3;
    for (i32 index = cell.first + lane(); index < minimum(cell.end, cell.first + MOST_COMPARED); index += LANES) {
      const Box truth = box_at(ground_truth.box, index);
      found |= (u32)are_close(other_detection, truth) << (DETECTION_FORMAT_1 + other);
      found |= (u32)are_close(detection, read_again(truth, true_format, other_true_format))
               << (GROUND_TRUTH_FORMAT_1 + other);
    }
  }
  return group_or(found);
}

DEVICE void count_readings(u64* counts, u32 readings, Trial trial) {
  for (; readings; readings &= readings - 1) atomic_add(&counts[CLUES + TRIALS * lowest_bit(readings) + trial], (u64)1);
}

// Each item is one of the first ranked detections. The lanes share out its image's ground truth.
GROUP_KERNEL(try_other_readings, Sample sample, GroundTruth ground_truth, i64 use_cats, Numbering numbering,
             i64 detection_format, i64 ground_truth_format, u64* __restrict__ counts) {
  const u32 of_labels = (1u << DETECTION_FORMAT_1) - (1u << IDS_PLUS_ONE);
  const u32 of_boxes = (1u << READINGS) - (1u << DETECTION_FORMAT_1);
  CellFinder finder;
  FOR_EACH_GROUP(row) {
    if (sample.rank[row] >= MOST_CONFIDENT) continue;
    const Span span = finder.in_image(ground_truth, sample.image[row]);
    if (sample.rank[row] >= span.end - span.first) continue;
    if (!is_confident(sample, row, span, [&](i64 each) { return sample.score[each]; })) continue;
    const Box detection = box_at(sample.box, sample.order[row]);
    const i32 category = sample.category[sample.order[row]];
    if (detection.width == 0 || detection.height == 0) continue;
    u32 tried = 0;
    u32 found = 0;
    bool all_within_one = true;
    for (i32 index = span.first + lane(); index < minimum(span.end, span.first + MOST_COMPARED); index += LANES) {
      const Box truth = box_at(ground_truth.box, index);
      const bool is_own = !use_cats || ground_truth.category[index] == category;
      all_within_one = all_within_one && is_within_one(truth);
      if (are_close(detection, truth)) {
        tried |= of_labels;
        found |= is_own ? 1u << AS_GIVEN : relabellings(numbering, category, ground_truth.category[index]);
      }
      tried |= is_own ? of_boxes : 0;
    }
    tried = group_or(tried);
    found = group_or(found);
    if (tried & of_boxes && !(found & 1u << AS_GIVEN)) {
      const Span cell = finder.find(ground_truth, use_cats, sample.image[row], category);
      found |= other_formats(detection, detection_format, ground_truth, cell, ground_truth_format);
    }
    all_within_one = !ballot(!all_within_one);
    if (lane() != 0) continue;
    tried &= ~relabellings(numbering, category, category);
    count_readings(counts, tried, TRIED);
    count_readings(counts, found, FOUND);
    count_readings(counts, found & 1u << AS_GIVEN ? tried : 0, LOST);
    atomic_add(&counts[SAMPLED], (u64)1);
    const Box between_corners = read_again(detection, detection_format, XYXY);
    if (minimum(between_corners.width, between_corners.height) < 0) atomic_add(&counts[NOT_CORNERS], (u64)1);
    if (is_within_one(detection) != all_within_one)
      atomic_add(&counts[all_within_one ? ONLY_GROUND_TRUTH_WITHIN_ONE : ONLY_DETECTION_WITHIN_ONE], (u64)1);
  }
}

// A YOLO line is "class x y width height confidence", in fractions of the image. If it had the confidence second,
// each number of the box was taken for the next, and the height for the score. It runs after the kernel above, on its
// items.
GROUP_KERNEL(try_confidence_second, Sample sample, GroundTruth ground_truth, i64 use_cats,
             const f64* __restrict__ image_sizes,  // [I, 2] height and width, or 0
             u64* __restrict__ counts) {
  if (8 * counts[CLUES + TRIALS * (int)AS_GIVEN + FOUND] > counts[SAMPLED]) return;  // The boxes match as they are.
  const auto centre_x = [&](i64 row) {
    const Box box = box_at(sample.box, sample.order[row]);
    return box.x + box.width / 2;
  };
  CellFinder finder;
  FOR_EACH_GROUP(row) {
    const i32 image = sample.image[row];
    const Span cell = finder.find(ground_truth, use_cats, image, sample.category[sample.order[row]]);
    const f64 height = image_sizes[2 * image];
    const f64 width = image_sizes[2 * image + 1];
    if (cell.first == cell.end || height <= 0 || width <= 0) continue;
    if (!is_confident(sample, row, finder.in_image(ground_truth, image), centre_x)) continue;
    const Box read = box_at(sample.box, sample.order[row]);
    const f64 aspect = width / height;
    const Box centred = {(read.y + read.height / 2) * aspect, read.width / aspect, read.height * aspect,
                         sample.score[row] * height};
    const Box meant = read_again(centred, XYWH, CXCYWH);
    bool found = false;
    for (i32 index = cell.first + lane(); index < minimum(cell.end, cell.first + MOST_COMPARED); index += LANES)
      found = found || are_close(meant, box_at(ground_truth.box, index));
    if (ballot(found) && lane() == 0) atomic_add(&counts[CONFIDENCE_SECOND], (u64)1);
  }
}

// Finds the cells in which the cap cuts detections off although there is more ground truth than the cap admits.
// A cell with more detections than the cap holds a multiple of the cap among its rows, and each item is such a row.
KERNEL(measure_cut_cells, const i32* __restrict__ image, const i32* __restrict__ category, const i32* __restrict__ rank,
       i64 rows, GroundTruth ground_truth, i64 use_cats, i64 cap, u64* __restrict__ counts) {
  CellFinder finder;
  FOR_EACH(item) {
    const i64 row = item * cap;
    const i64 first_cut = row - rank[row] + cap;
    if (rank[row] >= cap || first_cut >= rows || rank[first_cut] != cap) continue;
    const Span cell = finder.find(ground_truth, use_cats, image[row], category[row]);
    if (cell.end - cell.first <= cap) continue;
    const i64 end = partition_point_near(first_cut, rows, [&](i64 other) {
      return image[other] == image[row] && (!use_cats || category[other] == category[row]);
    });
    atomic_max(&counts[LARGEST_CUT_CELL], (u64)(end - first_cut + cap));
  }
}

KERNEL(count_invisible_poses, const i32* __restrict__ order,  // the rows that are kept
       const u8* __restrict__ labelled, i64 joints,           // [N, J]
       u64* __restrict__ counts) {
  u64 poses = 0;
  u64 invisible = 0;
  FOR_EACH(row) {
    i64 joint = 0;
    while (joint < joints && !labelled[order[row] * joints + joint]) ++joint;
    ++poses;
    invisible += joint == joints;
  }
  report_count(counts[POSES], poses);
  report_count(counts[INVISIBLE_POSES], invisible);
}
