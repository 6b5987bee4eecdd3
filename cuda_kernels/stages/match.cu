// Greedy matching, for all the criteria of a word at once. It sees only similarities, never boxes, masks or keypoints.
//
// A cell's detections take their turns best score first. In each criterion a detection takes, among the GTs that reach
// the threshold and are free or crowds, the greatest (not ignored, similarity, position): the later GT wins a tie.
#include "stages/similarities.cuh"

struct Matching {
  i64 rows;                // N, sorted by cell and rank
  const i32* rank;         // [N]
  const i32* span_first;   // [N]
  const i32* span_length;  // [N]
  u64* taken;              // [G, W] zeroed: criteria in which the GT is used up
  u8* matched;             // [N, flag_bytes] zeroed
  u8* ignored;             // [N, flag_bytes] zeroed: criteria matched to an ignored GT
  OPTIONAL i32* partner;   // [N] zeroed, or null: 1 + the GT matched in `partner_criterion`
  i64 partner_criterion;
};

template <typename Similarities>
DEVICE void match_detection(const Matching& matching, const GroundTruth& ground_truth, const Grid& grid, i64 row,
                            i64 word, const Similarities& similarity) {
  u64 open = grid.reached[grid.threshold_count * grid.words + word], matched = 0, ignored = 0, reached = 0;
  u64 with_ignored = 0;  // criteria in which some GT of the span is ignored
  i32 measured = -1;
  f64 value = 0;
  for (int settle_for_ignored = 0; settle_for_ignored <= ((open & with_ignored) != 0); ++settle_for_ignored) {
    // Each round gives the best GT every open criterion that it can have, so there are at most 64 rounds.
    for (i32 contenders = 2; contenders > 1;) {
      contenders = 0;
      i32 best = 0;
      f64 best_value = 0;
      u64 won = 0;
      similarity.each([&](i32 position) {
        const i32 gt = similarity.gt(position);
        const u64 regular = grid.inside[ground_truth.size[gt] * grid.words + word];
        u64 criteria = open & ~matching.taken[gt * grid.words + word] & (settle_for_ignored ? ~regular : regular);
        with_ignored |= ~regular;
        if (!criteria) return;
        if (gt != measured) {  // most spans hold one GT, which is then measured once
          measured = gt;
          value = similarity.to(position);
          reached = value < grid.thresholds[0] ? 0 : criteria_reached(grid, value, word);
        }
        if (!(criteria &= reached)) return;
        if (contenders++ == 0 || value > best_value || (value == best_value && gt > best)) {
          best = gt;
          best_value = value;
          won = criteria;
        }
      });
      if (!won) break;
      open &= ~won;
      if (!(ground_truth.flags[best] & REUSABLE)) matching.taken[best * grid.words + word] |= won;
      if (settle_for_ignored)
        ignored |= won;
      else if (ground_truth.flags[best] & UNCOUNTED)
        continue;
      matched |= won;
      if (matching.partner && matching.partner_criterion / 64 == word && won >> matching.partner_criterion % 64 & 1)
        matching.partner[row] = 1 + best;
    }
  }
  if (matched) store_criteria(grid, matching.matched, row, word, matched);
  if (ignored) store_criteria(grid, matching.ignored, row, word, ignored);
}

// The first row of a cell that has a span gives each of the cell's rows its turn. Returns the next row that might.
template <typename Source>
DEVICE i64 match_cell(const Matching& matching, const GroundTruth& ground_truth, const Grid& grid, const Source& source,
                      i64 lead) {
  if (!matching.span_length[lead]) return lead + 1;
  const i64 head = lead - matching.rank[lead];
  for (i64 earlier = lead - 1; earlier >= head; --earlier)
    if (matching.span_length[earlier]) return lead + 1;
  i64 row = lead;
  for (; row < matching.rows && matching.rank[row] == row - head; ++row) {
    if (!matching.span_length[row]) continue;
    const Span span = {matching.span_first[row], matching.span_first[row] + matching.span_length[row]};
    const auto similarity = similarities_of(source, ground_truth, row, span, grid.thresholds[0]);
    for (i64 word = 0; word < grid.words; ++word) match_detection(matching, ground_truth, grid, row, word, similarity);
  }
  return row;
}

// One item per row.
KERNEL(match_boxes, Matching matching, GroundTruth ground_truth, Grid grid, BoxIous similarities) {
  i64 next = 0;
  FOR_EACH(lead) {
    if (lead >= next) next = match_cell(matching, ground_truth, grid, similarities, lead);
  }
}

KERNEL(match_pairs, Matching matching, GroundTruth ground_truth, Grid grid, Pairs similarities) {
  i64 next = 0;
  FOR_EACH(lead)
    if (lead >= next) next = match_cell(matching, ground_truth, grid, similarities, lead);
}

// Counts each partner from the first GT of its row's cell, which is how it is stored beside retained IoUs.
KERNEL(number_partners_in_cells, const i32* __restrict__ cell_first, i32* __restrict__ partner) {  // [N]
  FOR_EACH(row)
    if (partner[row]) partner[row] -= cell_first[row];
}
