// A cell is one image's rows of one category, or all of them when categories are not used.
#pragma once
#include "prelude.cuh"

// Ground truth, sorted by image and category. Within a cell it keeps its given order, which decides ties.
struct Objects {
  i64 count;           // G
  const i32* image;    // [G]
  const i32* category; // [G]
  const f64* box;      // [G, 4]
  const u8* flags;     // [G] ObjectFlag
  const u16* size;     // [G] size class; 0 if the object is ignored
};

// The objects [first, end), or those places of the spatial index.
struct Span {
  i32 first, end;
};

// To be extended with places in ascending order.
#define NO_SPAN Span{LARGEST_I32, 0}

DEVICE void extend(Span& span, i32 place, bool wanted) {
  span = {smaller(span.first, choose(wanted, place, LARGEST_I32)), choose(wanted, place + 1, span.end)};
}

// Finds the objects of a cell. It searches little when cells are asked for in order, and most have no objects.
class CellFinder {
 public:
  DEVICE Span in_image(const Objects& objects, i32 image) {
    if (image != last_image) {
      const auto earlier = [&](i64 g) { return objects.image[g] < image; };
      const bool follows = last_image >= 0 && image > last_image;
      of_image.first = follows ? first_not_near(of_image.end, objects.count, earlier) : first_not(0, objects.count, earlier);
      of_image.end = first_not_near(of_image.first, objects.count, [&](i64 g) { return objects.image[g] == image; });
      last_image = image, last_category = NO_CATEGORY, of_cell = {of_image.first, of_image.first};
    }
    return of_image;
  }

  DEVICE Span in_cell(const Objects& objects, i32 image, i32 category) {
    const Span all = in_image(objects, image);
    if (category == last_category) return of_cell;
    const i32 from = category > last_category ? of_cell.end : all.first;
    of_cell = {from, from}, last_category = category;
    if (from == all.end || objects.category[from] > category) return of_cell;
    if (objects.category[from] < category)
      of_cell.first = first_not(from, all.end, [&](i64 g) { return objects.category[g] < category; });
    of_cell.end = first_not(of_cell.first, all.end, [&](i64 g) { return objects.category[g] == category; });
    return of_cell;
  }

 private:
  static const i64 NO_CATEGORY = -(1ll << 32);  // This lies below every label.
  i64 last_image = -1, last_category = NO_CATEGORY;
  Span of_image = {0, 0}, of_cell = {0, 0};
};
