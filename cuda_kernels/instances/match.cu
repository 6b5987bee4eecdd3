// Ranks detections within their cells, narrows each one's cell down to the GTs that it might match, and matches them.
#include "common/groups.cuh"
#include "common/stored.cuh"
#include "instances/similarities.cuh"

struct Ranked {
  i32* image;
  i32* category;
  f64* score;
  i32* rank;
  u16* size;
};

enum Ranking { ROWS_PER_RANKING = 128 };

// `order` lists the given rows by image, cell and descending score. There is one item per ROWS_PER_RANKING of them.
GROUP_KERNEL(rank_detections, GivenDetections given, const i32* __restrict__ order, i64 count, i64 use_cats, Grid grid,
             Ranked ranked) {
  const auto cell_of = [&](i32 source) {
    return (u64)given.image[source] << 32 | (use_cats ? (u32)given.category[source] : 0);
  };
  FOR_EACH_GROUP(item) {
    const i64 first = item * ROWS_PER_RANKING;
    const i64 end = minimum(first + ROWS_PER_RANKING, count);
    // Of the row before the group's current ones. The item's first cell may have begun earlier.
    u64 last_cell = cell_of(order[first]);
    i32 last_start =
        first - partition_point_near(0, first, [&](i64 back) { return cell_of(order[first - 1 - back]) == last_cell; });
#pragma unroll 1
    for (i64 row = first + lane(); row - lane() < end; row += LANES) {
      const i32 source = order[minimum(row, end - 1)];
      const u64 cell = cell_of(source);
      const u64 neighbour = shuffle(cell, maximum(lane() - 1, 0));
      const u32 starts = ballot(cell != (lane() ? neighbour : last_cell)) << (31 - lane());
      const i32 start = starts ? row - leading_zeros(starts) : last_start;
      last_cell = broadcast(cell, LANES - 1);
      last_start = broadcast(start, LANES - 1);
      if (row >= end) continue;
      ranked.image[row] = given.image[source];
      ranked.category[row] = given.category[source];
      ranked.score[row] = given.score[source];
      ranked.rank[row] = row - start;
      ranked.size[row] = size_class(grid, given.area[source]);
    }
  }
}

// A detection's span runs from the first to the last position in its cell whose box IoU reaches `threshold`. Most are
// empty or hold one GT, and none needs memory in proportion to the overlaps. A threshold of 0 gives the whole cell.
KERNEL(find_spans, Ranked ranked, BoxIous ious, GroundTruth ground_truth, i64 use_cats, i64 cap, f64 threshold,
       i32* __restrict__ span_first, i32* __restrict__ span_length) {  // [N]
  CellFinder finder;
  FOR_EACH(row) {
    prefetch_box(ious, minimum(row + 32, ITEMS_END - 1));
    const Span cell = finder.find(ground_truth, use_cats, ranked.image[row], ranked.category[row]);
    Span span = {cell.first, ranked.rank[row] < cap ? cell.end : cell.first};
    if (threshold > 0 && span.first < span.end) {
      const IousOfBox iou = similarities_of(ious, ground_truth, row, cell, threshold);
      span = NO_SPAN;
      iou.each([&](i32 position) { extend(span, position, iou.may_reach(position)); });
    }
    span_first[row] = minimum(span.first, cell.end);
    span_length[row] = maximum(span.end - span.first, 0);
  }
}

// Greedy matching settles all the criteria of a word at once. It sees only similarities, never boxes or masks.
//
// Detections take their turns best score first. At each criterion a detection takes, among the GTs that reach the
// threshold and are not used up, the greatest (not ignored, similarity, number). So the later GT wins a tie, unless
// the protocol says otherwise.
//
// Turns matter only among detections that compete for a GT, directly or through others. Those form a component, and
// each component is one work item. Rows and GTs are linked by their number plus 1, so that 0 is "none".
struct Component {
  i32 parent;  // a GT of the same component with a lower number; the root has none
  i32 first;   // the head of a list of rows, in no order
};

// A row that can match only reusable GTs competes with nobody. It joins a spare component, with a few of its
// neighbours.
enum Spare { ROWS_PER_SPARE = 16 };

struct Matching {
  const i32* span_first;        // [N]
  const i32* span_length;       // [N]
  Component* components;        // [G + spares] zeroed
  i32* next;                    // [N] the next row of the same list
  u64* taken;                   // [G, W] zeroed: the criteria at which the GT is used up
  u8* matched;                  // [N, flag_bytes] zeroed
  u8* ignored;                  // [N, flag_bytes] zeroed: the criteria at which the match is an ignored GT
  OPTIONAL i32* partner;        // [N] zeroed: the GT that is matched at `recorded_criterion`
  OPTIONAL i32* gt_matched_by;  // [G] zeroed: 1 + the row that uses the GT up there
  OPTIONAL f64* match_iou;      // [N, A] zeroed: the similarity of the match at each area range's first threshold
  i64 recorded_criterion;
  i64 earlier_gt_wins;
};

DEVICE Span span_of(const Matching& matching, i64 row) {
  return {matching.span_first[row], matching.span_first[row] + matching.span_length[row]};
}

// On its way it points each GT at its grandparent, which keeps the paths short.
DEVICE i32 root_of(Component* components, i32 gt) {
  while (const i32 parent = atomic_load(&components[gt].parent)) {
    const i32 grandparent = atomic_load(&components[parent - 1].parent);
    if (grandparent) atomic_exchange(&components[gt].parent, grandparent);
    gt = (grandparent ? grandparent : parent) - 1;
  }
  return gt;
}

DEVICE void unite(Component* components, i32 one, i32 other) {
  do {
    one = root_of(components, one);
    other = root_of(components, other);
  } while (one != other && atomic_swap_if(&components[maximum(one, other)].parent, 0, minimum(one, other) + 1));
}

// Unites the GTs that a row could use up, and puts the row on the list of one of them.
template <typename Source>
DEVICE void link_row(const Matching& matching, const GroundTruth& ground_truth, f64 threshold, const Source& source,
                     i64 row) {
  if (!matching.span_length[row]) return;
  i64 list = -1;
  const auto link = [&](i32 gt) {
    if (ground_truth.flags[gt] & REUSABLE) return;
    if (list >= 0) unite(matching.components, list, gt);
    list = gt;
  };
  const Span span = span_of(matching, row);
  if (span.end - span.first <= 2) {  // Linking one GT too many changes no result.
#pragma unroll 1
    for (i32 position = span.first; position < span.end; ++position) link(gt_in_span(source, row, position));
  } else {
    const auto similarity = similarities_of(source, ground_truth, row, span, threshold);
    similarity.each([&](i32 position) {
      if (similarity.may_reach(position)) link(similarity.gt(position));
    });
  }
  if (list < 0) list = ground_truth.count + row / ROWS_PER_SPARE;
  matching.next[row] = atomic_exchange(&matching.components[list].first, (i32)row + 1);
}

// Moves each GT's list to its root. There is one item per GT.
KERNEL(join_lists, Matching matching) {
  FOR_EACH(gt) {
    const i32 root = root_of(matching.components, gt);
    const i32 first = root == gt ? 0 : matching.components[gt].first;
    if (!first) continue;
    i32 last = first;
    while (matching.next[last - 1]) last = matching.next[last - 1];
    matching.next[last - 1] = atomic_exchange(&matching.components[root].first, first);
  }
}

DEVICE i32 merge_lists(i32* next, i32 one, i32 other) {
  const i32 first = minimum(one, other);
  i32 last = first;
  for (i32 waiting = maximum(one, other); waiting;) {
    const i32 following = next[last - 1];
    if (following && following < waiting) {
      last = following;
    } else {
      next[last - 1] = waiting;
      last = waiting;
      waiting = following;
    }
  }
  return first;
}

// Sorts a list by row, which is by rank. Descending runs are turned round, and merged as a binary counter carries.
DEVICE i32 sort_list(i32* next, i32 unsorted) {
  i32 merged[32];  // Entry n holds 2^n runs, if bit n of `runs` is set.
  u32 runs = 0;
  i32 list = 0;
  while (unsorted) {
    for (list = 0; unsorted && (!list || unsorted < list);) {
      const i32 following = next[unsorted - 1];
      next[unsorted - 1] = list;
      list = unsorted;
      unsorted = following;
    }
    // The last run is merged with all that are left.
    u32 carries = unsorted ? below_lowest(~runs) : runs;
    for (; carries; carries &= carries - 1) list = merge_lists(next, merged[lowest_bit(carries)], list);
    merged[lowest_bit(++runs)] = list;
  }
  return list;
}

// What one GT offers a detection, at the criteria where it is ignored or at those where it is not.
struct Offer {
  u64 merit;  // The top bit says "not ignored". The others are the similarity's, which order as it does.
  u64 criteria;
  i32 gt;
  i32 precedence;  // The greater wins equal merit.
};

// The best few offers, best first.
struct BestOffers {
  static const int MOST = 6;
  Offer best[MOST + 1];
  int count = 0;
  bool has_overflowed = false;

  DEVICE void add(const Offer& offer) {
    int position = count;
#pragma unroll 1
    for (; position && (offer.merit > best[position - 1].merit ||
                        (offer.merit == best[position - 1].merit && offer.precedence > best[position - 1].precedence));
         --position)
      best[position] = best[position - 1];
    best[position] = offer;
    has_overflowed |= count == MOST;
    count += count < MOST;
  }
};

DEVICE void record_match_iou(const Matching& matching, const Grid& grid, i64 row, i64 word, u64 won, u64 merit) {
#pragma unroll 1
  for (i64 area = 0; area < grid.area_count; ++area) {
    const i64 criterion = area * grid.threshold_count;
    if (criterion >> 6 == word && won >> (criterion & 63) & 1)
      matching.match_iou[row * grid.area_count + area] = from_bits(merit << 1 >> 1);
  }
}

// Each offer in turn wins all of its criteria that are still open. Further rounds are needed only after an overflow.
template <typename Similarities>
DEVICE void match_detection(const Matching& matching, const GroundTruth& ground_truth, const Grid& grid, i64 row,
                            i64 word, const Similarities& similarity) {
  u64 open = ~0ull;
  u64 matched = 0;
  u64 ignored = 0;
#pragma unroll 1
  for (bool has_more = true; has_more;) {
    BestOffers offers;
    similarity.each([&](i32 position) {
      // A GT that is not reached may belong to another component, so its `taken` must not be read.
      const f64 value = similarity.to(position);
      if (!(value >= similarity.threshold)) return;
      const i32 gt = similarity.gt(position);
      const u64 criteria = open & criteria_reached(grid, value, word) & ~matching.taken[gt * grid.words + word];
      if (!criteria || ground_truth.flags[gt] & UNMATCHABLE) return;
      const i32 precedence = matching.earlier_gt_wins ? -gt : gt;
      const u64 regular = grid.inside[ground_truth.size[gt] * grid.words + word];
      const u64 merit = bits_of(value + 0.0);
      if (criteria & regular) offers.add({merit | 1ull << 63, criteria & regular, gt, precedence});
      if (criteria & ~regular) offers.add({merit, criteria & ~regular, gt, precedence});
    });
#pragma unroll 1
    for (int turn = 0; turn < offers.count; ++turn) {
      const Offer& offer = offers.best[turn];
      const u64 won = offer.criteria & open;
      if (!won) continue;
      open &= ~won;
      const u8 treatment = ground_truth.flags[offer.gt];
      const bool is_regular = offer.merit >> 63;
      const bool is_recorded = matching.recorded_criterion / 64 == word && won >> matching.recorded_criterion % 64 & 1;
      if (!(treatment & REUSABLE)) {
        matching.taken[offer.gt * grid.words + word] |= won;
        if (matching.gt_matched_by && is_recorded) matching.gt_matched_by[offer.gt] = 1 + row;
      }
      if (is_regular && treatment & UNCOUNTED) continue;
      ignored |= is_regular ? 0 : won;
      matched |= won;
      if (matching.match_iou) record_match_iou(matching, grid, row, word, won, offer.merit);
      if (matching.partner && is_recorded) matching.partner[row] = 1 + offer.gt;
    }
    has_more = offers.has_overflowed;
  }
  if (matched) store_criteria(grid, matching.matched, row, word, matched);
  if (ignored) store_criteria(grid, matching.ignored, row, word, ignored);
}

template <typename Source>
DEVICE void match_component(const Matching& matching, const GroundTruth& ground_truth, const Grid& grid,
                            const Source& source, i64 root) {
  const Component component = matching.components[root];
  if (component.parent || !component.first) return;
  const f64 lowest_threshold = grid.thresholds[0];
  for (i32 link = sort_list(matching.next, component.first); link; link = matching.next[link - 1]) {
    const i64 row = link - 1;
    const auto similarity = similarities_of(source, ground_truth, row, span_of(matching, row), lowest_threshold);
#pragma unroll 1
    for (i64 word = 0; word < grid.words; ++word) match_detection(matching, ground_truth, grid, row, word, similarity);
  }
}

// These two have one item per row.
KERNEL(link_boxes, Matching matching, GroundTruth ground_truth, f64 threshold, BoxIous similarities) {
  FOR_EACH(row) link_row(matching, ground_truth, threshold, similarities, row);
}

KERNEL(link_pairs, Matching matching, GroundTruth ground_truth, f64 threshold, Pairs similarities) {
  FOR_EACH(row) link_row(matching, ground_truth, threshold, similarities, row);
}

// The rows that match are few and far between, so a CPU would wait for each of their columns in turn.
DEVICE void prefetch_components(const Matching& matching, const Grid& grid, const BoxIous& ious, i64 root, i64 end) {
  const auto row_of = [&](i64 ahead) { return matching.components[minimum(root + ahead, end - 1)].first - 1; };
  const i64 later = maximum(row_of(12), 0);
  prefetch(matching.next + later);
  prefetch(matching.span_first + later);
  prefetch(matching.span_length + later);
  prefetch(matching.matched + later * grid.flag_bytes);
  prefetch(matching.ignored + later * grid.flag_bytes);
  prefetch(ious.order + later);
  const i64 soon = row_of(6);
  if (soon < 0) return;
  prefetch_box(ious, soon);
  prefetch_box(ious, maximum(matching.next[soon] - 1, 0));
}

// These two have one item per GT and per spare component.
KERNEL(match_boxes, Matching matching, GroundTruth ground_truth, Grid grid, BoxIous similarities) {
  FOR_EACH(root) {
    if (LANES == 1) prefetch_components(matching, grid, similarities, root, ITEMS_END);
    match_component(matching, ground_truth, grid, similarities, root);
  }
}

KERNEL(match_pairs, Matching matching, GroundTruth ground_truth, Grid grid, Pairs similarities) {
  FOR_EACH(root) match_component(matching, ground_truth, grid, similarities, root);
}

// Counts each partner from the first GT of its row's cell, which is how it is stored beside retained IoUs.
KERNEL(number_partners_in_cells, const i32* __restrict__ cell_first, i32* __restrict__ partner) {  // [N]
  FOR_EACH(row)
    if (partner[row]) partner[row] -= cell_first[row];
}
