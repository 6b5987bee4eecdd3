// Ranks detections within their cells, and narrows each one's cell down to the objects that it might match.
#include "cells.cuh"
#include "given_boxes.cuh"
#include "grid.cuh"

// A batch's detections, in the order given.
struct Given {
  const i32* image;
  const i32* category;
  const f64* score;
  const f64* area;
};

struct Ranked {
  i32* image;
  i32* category;
  f64* score;
  i32* rank;
  u16* size;
};

// `order` lists the given rows by image, cell and descending score.
KERNEL(rank_detections, Given given, const i32* __restrict__ order, i64 use_cats, Grid grid, Ranked ranked) {
  i64 next_row = -1, cell_start = 0;
  i32 last_image = 0, last_category = 0;
  FOR_EACH(row) {
    const i32 source = order[row], image = given.image[source], category = given.category[source];
    if (row != next_row) {
      cell_start = first_not(0, row, [&](i64 at) {
        return given.image[order[at]] != image || (use_cats && given.category[order[at]] != category);
      });
    } else {
      cell_start = (image != last_image) | (use_cats & (category != last_category)) ? row : cell_start;
    }
    next_row = row + 1, last_image = image, last_category = category;
    ranked.image[row] = image;
    ranked.category[row] = category;
    ranked.score[row] = given.score[source];
    ranked.rank[row] = row - cell_start;
    ranked.size[row] = size_class(grid, given.area[source]);
  }
}

KERNEL(classify_objects, const f64* __restrict__ area, const u8* __restrict__ flags, Grid grid, u16* __restrict__ size) {
  FOR_EACH(object) size[object] = flags[object] & IGNORED ? 0 : size_class(grid, area[object]);
}

// A detection's span runs from the first to the last object of its cell whose box IoU reaches `floor`. Most are
// empty or hold one object, and none needs memory in proportion to the overlaps.
KERNEL(find_spans, Ranked ranked, const i32* __restrict__ order,
       GivenBoxes boxes, Objects objects, i64 use_cats, i64 cap, f64 floor,
       i32* __restrict__ span_first, i32* __restrict__ span_length) {  // [N]
  CellFinder finder;
  FOR_EACH(row) {
    prefetch_box(boxes, order[smaller(row + LOOK_AHEAD, ITEMS_END - 1)]);
    const Span cell = use_cats ? finder.in_cell(objects, ranked.image[row], ranked.category[row])
                               : finder.in_image(objects, ranked.image[row]);
    Span span = {cell.first, ranked.rank[row] < cap ? cell.end : cell.first};
    if (floor > 0 && span.first < span.end) {
      const Box detection = read_box(boxes, order[row]);
      const Core core = core_of(detection, floor);
      span = {cell.end, cell.first};
      for (i64 block = cell.first; block < cell.end; block += 64) {
        u64 reaching = 0;  // as bits, since a CPU could not predict a branch on each
        for (i64 object = smaller<i64>(block + 64, cell.end); object-- > block;)
          reaching = 2 * reaching + reaches(objects.box + 4 * object, core);
        for (; reaching; reaching &= reaching - 1) {
          const i32 object = block + lowest_bit(reaching);
          const bool near = box_iou(detection, box_at(objects.box, object), objects.flags[object] & CROWD) >= floor;
          span = {smaller(span.first, object + (cell.end - object) * !near), larger(span.end, (object + 1) * near)};
        }
      }
    }
    span_first[row] = span.first;
    span_length[row] = larger(span.end - span.first, 0);
  }
}

// Spells the spans out as pairs, for a similarity that is costly enough to be a work item of its own.
KERNEL(list_pairs, const i32* __restrict__ order, const i32* __restrict__ span_first,
       const i64* __restrict__ offsets,  // [N + 1] each row's first pair
       i32* __restrict__ pair_detection, i32* __restrict__ pair_object) {  // [P]
  FOR_EACH(row) {
    for (i64 pair = offsets[row]; pair < offsets[row + 1]; ++pair) {
      pair_detection[pair] = order[row];
      pair_object[pair] = span_first[row] + (pair - offsets[row]);
    }
  }
}
