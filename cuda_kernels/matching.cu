// Greedy matching, for all the lanes of a word at once. It sees only similarities, never boxes, masks or keypoints.
//
// A cell's detections take their turns best score first. In each lane a detection takes, among the objects that reach
// the threshold and are free or crowds, the greatest (not ignored, similarity, position): the later object wins a tie.
#include "similarities.cuh"

struct Matching {
  i64 rows;                // N, sorted by cell and rank
  const i32* rank;         // [N]
  const i32* span_first;   // [N]
  const i32* span_length;  // [N]
  u64* taken;              // [G, W] zeroed: lanes in which the object is used up
  u8* matched;             // [N, flag_bytes] zeroed
  u8* ignored;             // [N, flag_bytes] zeroed: lanes matched to an ignored object
  i32* partner;            // [N] zeroed, or null: 1 + the object matched in `partner_lane`
  i64 partner_lane;
};

template <typename Similarities>
DEVICE void match_detection(const Matching& m, const Objects& objects, const Grid& grid, i64 row, i64 word,
                            const Similarities& similarity) {
  u64 open = grid.reached[grid.thresholds * grid.words + word], matched = 0, ignored = 0, reached = 0;
  u64 with_ignored = 0;  // lanes in which some object of the span is ignored
  i32 measured = -1;
  f64 value = 0;
  for (int settle_for_ignored = 0; settle_for_ignored <= ((open & with_ignored) != 0); ++settle_for_ignored) {
    // Each round gives the best object every open lane that it can have, so there are at most 64 rounds.
    for (i32 contenders = 2; contenders > 1;) {
      contenders = 0;
      i32 best = 0;
      f64 best_value = 0;
      u64 won = 0;
      similarity.each([&](i32 place) {
        const i32 object = similarity.object(place);
        const u64 regular = grid.inside[objects.size[object] * grid.words + word];
        u64 lanes = open & ~m.taken[object * grid.words + word] & (settle_for_ignored ? ~regular : regular);
        with_ignored |= ~regular;
        if (!lanes) return;
        if (object != measured) {  // most spans hold one object, which is then measured once
          measured = object;
          value = similarity.to(place);
          reached = value < grid.floors[0] ? 0 : lanes_reached(grid, value, word);
        }
        if (!(lanes &= reached)) return;
        if (contenders++ == 0 || value > best_value || (value == best_value && object > best)) {
          best = object;
          best_value = value;
          won = lanes;
        }
      });
      if (!won) break;
      open &= ~won;
      if (!(objects.flags[best] & CROWD)) m.taken[best * grid.words + word] |= won;
      if (settle_for_ignored) ignored |= won;
      else if (objects.flags[best] & UNCOUNTED) continue;
      matched |= won;
      if (m.partner && m.partner_lane / 64 == word && won >> m.partner_lane % 64 & 1) m.partner[row] = 1 + best;
    }
  }
  if (matched) store_lanes(grid, m.matched, row, word, matched);
  if (ignored) store_lanes(grid, m.ignored, row, word, ignored);
}

// The first row of a cell that has a span gives each of the cell's rows its turn. Returns the next row that might.
template <typename Source>
DEVICE i64 match_cell(const Matching& m, const Objects& objects, const Grid& grid, const Source& source, i64 lead) {
  if (!m.span_length[lead]) return lead + 1;
  const i64 head = lead - m.rank[lead];
  for (i64 earlier = lead - 1; earlier >= head; --earlier)
    if (m.span_length[earlier]) return lead + 1;
  i64 row = lead;
  for (; row < m.rows && m.rank[row] == row - head; ++row) {
    if (!m.span_length[row]) continue;
    const Span span = {m.span_first[row], m.span_first[row] + m.span_length[row]};
    const auto similarity = similarities_of(source, objects, row, span, grid.floors[0]);
    for (i64 word = 0; word < grid.words; ++word) match_detection(m, objects, grid, row, word, similarity);
  }
  return row;
}

// One item per row.
KERNEL(match_boxes, Matching m, Objects objects, Grid grid, BoxIous ious) {
  i64 next = 0;
  FOR_EACH(lead) {
    const i64 soon = smaller(lead + 4 * LOOK_AHEAD, m.rows - 1);
    prefetch(ious.boxes + 4 * (i64)ious.order[m.span_length[soon] ? soon : lead]);
    if (lead >= next) next = match_cell(m, objects, grid, ious, lead);
  }
}

KERNEL(match_pairs, Matching m, Objects objects, Grid grid, Pairs pairs) {
  i64 next = 0;
  FOR_EACH(lead) if (lead >= next) next = match_cell(m, objects, grid, pairs, lead);
}

// Counts each partner from the first object of its row's cell, which is how it is stored beside retained IoUs.
KERNEL(number_partners_in_cells, const i32* __restrict__ cell_first, i32* __restrict__ partner) {  // [N]
  FOR_EACH(row) if (partner[row]) partner[row] -= cell_first[row];
}
