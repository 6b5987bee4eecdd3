// Ranks detections within their cells, and narrows each one's cell down to the objects that it might match.
#include "pair_list.cuh"
#include "similarities.cuh"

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
      cell_start = row - first_not_near(0, row, [&](i64 back) {
        const i32 earlier = order[row - 1 - back];
        return given.image[earlier] == image && (!use_cats || given.category[earlier] == category);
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

// A detection's span runs from the first to the last place in its cell whose box IoU reaches `floor`. Most are empty or
// hold one object, and none needs memory in proportion to the overlaps. A floor of 0 gives the whole cell.
KERNEL(find_spans, const i32* __restrict__ image, const i32* __restrict__ category, const i32* __restrict__ rank,
       BoxIous ious, Objects objects, i64 use_cats, i64 cap, f64 floor,
       i32* __restrict__ span_first, i32* __restrict__ span_length) {  // [N]
  CellFinder finder;
  FOR_EACH(row) {
    prefetch(ious.boxes + 4 * (i64)ious.order[smaller(row + LOOK_AHEAD, ITEMS_END - 1)]);
    const Span cell = use_cats ? finder.in_cell(objects, image[row], category[row]) : finder.in_image(objects, image[row]);
    Span span = {cell.first, rank[row] < cap ? cell.end : cell.first};
    if (floor > 0 && span.first < span.end) {
      const IousOfBox iou = similarities_of(ious, objects, row, cell, floor);
      span = NO_SPAN;
      iou.each([&](i32 place) { extend(span, place, iou.to(place) >= floor); });
    }
    span_first[row] = smaller(span.first, cell.end);
    span_length[row] = larger(span.end - span.first, 0);
  }
}

// Pairs each row with the objects whose box IoU reaches the `floor` that its span was found with. At a floor of 0 those
// are all the objects of its cell, and they are listed in their given order, as retained IoUs are stored.
KERNEL(list_pairs_by_box, PairList list, BoxIous ious, Objects objects, f64 floor) {
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      if (floor <= 0) {
        for (i32 object = span.first; object < span.end; ++object) add(object);
      } else if (span.end - span.first <= 2) {  // both ends of a span are known to reach the floor
        for (i32 place = span.first; place < span.end; ++place) add(object_at(ious.index, place));
      } else {
        const IousOfBox iou = similarities_of(ious, objects, row, span, floor);
        iou.each([&](i32 place) {
          if (iou.to(place) >= floor) add(iou.object(place));
        });
      }
    });
  }
}
