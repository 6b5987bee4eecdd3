// Selecting and counting the stored rows by their outcome.
#include "common/outcomes.cuh"

// `before` is the running count of the flagged places.
KERNEL(list_flagged, const i64* __restrict__ before, i32* __restrict__ places) {  // [N + 1], [before[N]]
  FOR_EACH(at)
    if (before[at + 1] > before[at]) places[before[at]] = at;
}

// One item per listed row.
KERNEL(list_outcomes, Judged rows, Grid grid, i64 first_lane, i64 lanes, const i32* __restrict__ listed, i64 count,
       u8* __restrict__ outcome) {  // [lanes, count]
  FOR_EACH(at) {
    for (i64 lane = 0; lane < lanes; ++lane)
      outcome[lane * count + at] = outcome_of(rows, grid, listed[at], first_lane + lane);
  }
}

// A sort key that puts the scored rows first, by class.
KERNEL(list_classes, Judged rows, i32* __restrict__ place) {
  FOR_EACH(row) place[row] = is_scored(rows, row) ? class_of(rows, row) : -1;
}

enum Tally { N_SCORED, N_FOUND_IN_AREA, N_FOUND, N_FALSE, N_FOUND_OTHER, N_FALSE_OTHER, TALLIES };

// Counts per group, at two lanes of one area range. A group's rows mostly come together, and are then added at once.
KERNEL(tally_detections, Judged rows, Grid grid, i64 lane, i64 other_lane,
       const i32* __restrict__ group,  // [N] or null for one group
       u64* __restrict__ counts) {     // [groups, TALLIES] zeroed
  const i64 area = lane / grid.threshold_count;
  u64 run[TALLIES] = {};
  i64 current = 0;
  const auto flush = [&] {
    for (int tally = 0; tally < TALLIES; run[tally++] = 0)
      if (run[tally]) atomic_add(&counts[current * TALLIES + tally], run[tally]);
  };
  FOR_EACH(row) {
    const u8 outcome = outcome_of(rows, grid, row, lane), other = outcome_of(rows, grid, row, other_lane);
    if (outcome == UNSCORED) continue;
    if (group && group[row] != current) flush(), current = group[row];
    ++run[N_SCORED];
    if (const int matches = flags_in_area(grid, rows.matched, row, area))
      run[N_FOUND_IN_AREA] += matches - flags_in_area(grid, rows.ignored, row, area);
    run[N_FOUND] += outcome == TRUE_POSITIVE, run[N_FALSE] += outcome == FALSE_POSITIVE;
    run[N_FOUND_OTHER] += other == TRUE_POSITIVE, run[N_FALSE_OTHER] += other == FALSE_POSITIVE;
  }
  flush();
}

// Counts the objects that are not ignored in the lane.
KERNEL(tally_objects, const i32* __restrict__ image, const u16* __restrict__ size, const u32* __restrict__ image_weight,
       Grid grid, i64 lane,
       const i32* __restrict__ group,  // [G] or null for one group
       u64* __restrict__ counts) {     // [groups] zeroed
  FOR_EACH(object) {
    if (size_counts_at(grid, size[object], lane) && (!image_weight || image_weight[image[object]]))
      atomic_add(&counts[group ? group[object] : 0], 1ull);
  }
}
