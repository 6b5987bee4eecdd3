// Ranks detections within their cells, and narrows each one's cell down to the GTs that it might match.
#include "common/stored.cuh"
#include "stages/similarities.cuh"

struct Ranked {
  i32* image;
  i32* category;
  f64* score;
  i32* rank;
  u16* size;
};

// `order` lists the given rows by image, cell and descending score.
KERNEL(rank_detections, GivenDetections given, const i32* __restrict__ order, i64 use_cats, Grid grid, Ranked ranked) {
  i64 next_row = -1;
  i64 cell_start = 0;
  i32 last_image = 0;
  i32 last_category = 0;
  FOR_EACH(row) {
    const i32 source = order[row];
    const i32 image = given.image[source];
    const i32 category = given.category[source];
    if (row != next_row) {
      cell_start = row - partition_point_near(0, row, [&](i64 back) {
                     const i32 earlier = order[row - 1 - back];
                     return given.image[earlier] == image && (!use_cats || given.category[earlier] == category);
                   });
    } else {
      cell_start = (image != last_image) | (use_cats & (category != last_category)) ? row : cell_start;
    }
    next_row = row + 1;
    last_image = image;
    last_category = category;
    ranked.image[row] = image;
    ranked.category[row] = category;
    ranked.score[row] = given.score[source];
    ranked.rank[row] = row - cell_start;
    ranked.size[row] = size_class(grid, given.area[source]);
  }
}

// A detection's span runs from the first to the last position in its cell whose box IoU reaches `threshold`. Most are
// empty or hold one GT, and none needs memory in proportion to the overlaps. A threshold of 0 gives the whole cell.
KERNEL(find_spans, Ranked ranked, BoxIous ious, GroundTruth ground_truth, i64 use_cats, i64 cap, f64 threshold,
       i32* __restrict__ span_first, i32* __restrict__ span_length) {  // [N]
  CellFinder finder;
  FOR_EACH(row) {
    const Span cell = finder.find(ground_truth, use_cats, ranked.image[row], ranked.category[row]);
    Span span = {cell.first, ranked.rank[row] < cap ? cell.end : cell.first};
    if (threshold > 0 && span.first < span.end) {
      const IousOfBox iou = similarities_of(ious, ground_truth, row, cell, threshold);
      span = NO_SPAN;
      iou.each([&](i32 position) { extend(span, position, iou.to(position) >= threshold); });
    }
    span_first[row] = minimum(span.first, cell.end);
    span_length[row] = maximum(span.end - span.first, 0);
  }
}
