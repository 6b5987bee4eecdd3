// A cell is one image's rows of one category, or all of the image's rows when categories are not used.
#pragma once
#include "common/prelude.cuh"

// Rows that are sorted by image and category.
struct CellIndex {
  i64 count;
  const i32* image;                  // [count]
  const i32* category;               // [count]
  OPTIONAL const i32* image_starts;  // [I + 1] each image's first row, which spares a search
};

// What the input says of a GT. A protocol turns them into its `Treatment`.
// COUNTS_KEYPOINTS means that its `num_keypoints` field is positive, which overrules its visibilities.
enum Fact { IS_CROWD = 1, HAS_IGNORE = 2, HAS_ID_ZERO = 4, COUNTS_KEYPOINTS = 8, HAS_NO_KEYPOINTS = 16 };

enum Treatment {
  REUSABLE = 1,             // A match does not use it up.
  IGNORED = 2,              // It need not be found, and a detection that matches it is ignored.
  UNCOUNTED = 4,            // A match uses it up, and then does not count. pycocotools treats id 0 so.
  IOU_OVER_DETECTION = 16,  // Its intersection is divided by the detection's area, and not by the union.
  UNMATCHABLE = 32          // No detection can take it.
};

// Within a cell the GTs keep their given order, which decides ties.
struct GroundTruth : CellIndex {
  const f64* box;   // [G, 4]
  const u8* flags;  // [G] Treatment
  const u16* size;  // [G] the size class, or 0 if the GT is ignored
};

// A range of GTs, or of positions in the spatial index.
struct Span {
  i32 first, end;
};

// `extend` must be given its positions in ascending order.
#define NO_SPAN Span{LARGEST_I32, 0}

DEVICE void extend(Span& span, i32 position, bool wanted) {
  const i32 mask = -(i32)wanted;  // A CPU could not predict a branch here.
  span.first = minimum(span.first, (position | ~mask) & LARGEST_I32);
  span.end = maximum(span.end, (position + 1) & mask);
}

// Remembers its last answer, and so searches little when cells are asked for in order.
class CellFinder {
 public:
  DEVICE Span in_image(const CellIndex& cells, i32 image) {
    if (image == last_image) return of_image;
    if (cells.image_starts) {
      of_image = {cells.image_starts[image], cells.image_starts[image + 1]};
    } else {
      const i32 from = last_image >= 0 && image > last_image ? of_image.end : 0;
      of_image.first = partition_point_near(from, cells.count, [&](i64 row) { return cells.image[row] < image; });
      of_image.end =
          partition_point_near(of_image.first, cells.count, [&](i64 row) { return cells.image[row] == image; });
    }
    last_image = image;
    last_category = NO_CATEGORY;
    of_cell = {of_image.first, of_image.first};
    return of_image;
  }

  DEVICE Span in_cell(const CellIndex& cells, i32 image, i32 category) {
    const Span all = in_image(cells, image);
    if (category == last_category) return of_cell;
    const i32 from = category > last_category ? of_cell.end : all.first;
    of_cell = {from, from};
    last_category = category;
    if (from == all.end || cells.category[from] > category) return of_cell;
    if (cells.category[from] < category)
      of_cell.first = partition_point(from, all.end, [&](i64 row) { return cells.category[row] < category; });
    of_cell.end = partition_point(of_cell.first, all.end, [&](i64 row) { return cells.category[row] == category; });
    return of_cell;
  }

  DEVICE Span find(const CellIndex& cells, bool use_cats, i32 image, i32 category) {
    return use_cats ? in_cell(cells, image, category) : in_image(cells, image);
  }

 private:
  static const i64 NO_CATEGORY = -(1ll << 32);  // below every label
  i64 last_image = -1;
  i64 last_category = NO_CATEGORY;
  Span of_image = {0, 0};
  Span of_cell = {0, 0};
};
