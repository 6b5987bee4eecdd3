// Selects and counts the stored rows by their outcome.
#include "common/groups.cuh"
#include "common/outcomes.cuh"

KERNEL(list_flagged,
       const i64* __restrict__ before,  // [N + 1] the running count of the flags
       i32* __restrict__ positions) {   // [before[N]]
  FOR_EACH(position)
    if (before[position + 1] > before[position]) positions[before[position]] = position;
}

// One item per listed row.
KERNEL(list_outcomes, Judged rows, Grid grid, i64 first_criterion, i64 criteria,
       const i32* __restrict__ listed,  // [count]
       i64 count,
       u8* __restrict__ outcome) {  // [criteria, count]
  FOR_EACH(position) {
    for (i64 step = 0; step < criteria; ++step)
      outcome[step * count + position] = outcome_of(rows, grid, listed[position], first_criterion + step);
  }
}

// -1 for a row that is not scored, which as a sort key puts it last.
KERNEL(list_classes, Judged rows, i32* __restrict__ row_class) {  // [N]
  FOR_EACH(row) row_class[row] = is_scored(rows, row) ? class_of(rows, row) : -1;
}

// Copies the column `category`, with the rows that are not scored set aside.
KERNEL(set_aside_unscored, Judged rows, i32* __restrict__ category) {  // [N]
  FOR_EACH(row) category[row] = is_scored(rows, row) ? rows.category[row] : rows.categories;
}

// A cell's scored rows are its first ones, so the last of them knows their number from its rank, and adds them all.
KERNEL(count_scored_by_class, Judged rows, i64 count, u64* __restrict__ counts) {  // [K] zeroed
  FOR_EACH(row) {
    const bool is_followed = row + 1 < count && rows.rank[row + 1] && is_scored(rows, row + 1);
    if (!is_followed && is_scored(rows, row)) atomic_add(&counts[class_of(rows, row)], (u64)rows.rank[row] + 1);
  }
}

// N_TP_IN_AREA sums the true positives over all the thresholds of the area range.
enum Tally { N_SCORED, N_TP_IN_AREA, N_TP, N_FP, N_TP_OTHER, N_FP_OTHER, TALLIES };

// Counts each image's outcomes at two criteria of one area range. An item is a chunk of the rows. An image's rows are
// contiguous, so a group adds up those in its chunk before it touches the counters.
GROUP_KERNEL(tally_images, Judged rows, i64 count, i64 chunk_rows, Grid grid, i64 criterion, i64 other_criterion,
             u64* __restrict__ counts) {  // [I, TALLIES] zeroed
  const i64 area = criterion / grid.threshold_count;
  FOR_EACH_GROUP(chunk) {
    const i64 chunk_end = minimum((chunk + 1) * chunk_rows, count);
    for (i64 first = chunk * chunk_rows; first < chunk_end;) {
      const i64 image = rows.image[first];
      const i64 end = partition_point_near(first, chunk_end, [&](i64 row) { return rows.image[row] == image; });
      u32 tallies[TALLIES] = {};
      for (i64 row = first + lane(); row < end; row += LANES) {
        const u8 outcome = outcome_of(rows, grid, row, criterion);
        const u8 other = outcome_of(rows, grid, row, other_criterion);
        if (outcome == UNSCORED) continue;
        ++tallies[N_SCORED];
        if (const int matches = flags_in_area(grid, rows.matched, row, area))
          tallies[N_TP_IN_AREA] += matches - flags_in_area(grid, rows.ignored, row, area);
        tallies[N_TP] += outcome == TRUE_POSITIVE;
        tallies[N_FP] += outcome == FALSE_POSITIVE;
        tallies[N_TP_OTHER] += other == TRUE_POSITIVE;
        tallies[N_FP_OTHER] += other == FALSE_POSITIVE;
      }
      for (int tally = 0; tally < TALLIES; ++tally) {
        const u64 sum = group_sum(tallies[tally]);
        if (sum && lane() == 0) atomic_add(&counts[image * TALLIES + tally], sum);
      }
      first = end;
    }
  }
}

// Counts the GTs that are not ignored at the criterion.
KERNEL(tally_ground_truth,
       const i32* __restrict__ image,                  // [G]
       const u16* __restrict__ size,                   // [G]
       OPTIONAL const u32* __restrict__ image_weight,  // [I] 0 for an image that is left out
       Grid grid, i64 criterion,
       OPTIONAL const i32* __restrict__ counter,  // [G] where each GT is counted, or null if there is one counter
       u64* __restrict__ counts) {                // zeroed
  FOR_EACH(gt) {
    if (size_counts_at(grid, size[gt], criterion) && (!image_weight || image_weight[image[gt]]))
      atomic_add(&counts[counter ? counter[gt] : 0], 1ull);
  }
}
