// LVIS' federated rules apply to a batch before it is ranked.
#include "common/cells.cuh"
#include "common/stored.cuh"

// The cells in which the category is known to be present or absent.
struct JudgedCells : CellIndex {
  const u8* incomplete;  // Not all of the cell's GTs are labelled.
};

KERNEL(federate,
       const i32* __restrict__ order,  // [N] the rows by image and descending score
       GivenDetections given, JudgedCells judged,
       i64 cap,                     // It holds for each image, over all categories and before any other rule.
       i64 set_aside,               // Detections that are not scored get this category.
       i32* __restrict__ category,  // [N]
       f64* __restrict__ area) {    // [N] NaN, which is in no range, where a miss is not held against the detection
  CellFinder finder;
  FOR_EACH(position) {
    const i32 row = order[position];
    const i32 image = given.image[row];
    const bool within_cap = position < cap || given.image[order[position - cap]] != image;
    Span cell = {0, 0};
    if (image >= 0 && within_cap && given.area[row] > 0) cell = finder.in_cell(judged, image, given.category[row]);
    const bool scored = cell.first < cell.end;
    category[row] = scored ? given.category[row] : set_aside;
    area[row] = scored && !judged.incomplete[cell.first] ? given.area[row] : not_a_number();
  }
}
