// Says why each detection of a batch is no true positive, from its similarity to the GTs of every class.
#include "common/outcomes.cuh"
#include "instances/error_types.cuh"
#include "instances/similarities.cuh"

// A matched batch, seen again by image and descending score. A position in that order lies in the same image as
// the ranked row of the same number.
struct ByScore {
  Stored ranked;
  i32* row;  // [N] the ranked row at each position
  i64 cap;
  i64 set_aside;          // Detections of this category are not scored.
  const i32* span_first;  // [N] by position, over all of the image's GTs
  i32* span_length;
};

DEVICE bool is_scored(const ByScore& detections, i32 row) {
  return detections.ranked.rank[row] < detections.cap && detections.ranked.category[row] != detections.set_aside;
}

// Fills `row`, and empties the spans of the detections that are not scored.
KERNEL(list_by_score, ByScore detections,
       const i32* __restrict__ by_score,      // [N] the given row at each position
       const i32* __restrict__ ranked_row) {  // of each given row
  FOR_EACH(position) {
    detections.row[position] = ranked_row[by_score[position]];
    if (!is_scored(detections, detections.row[position])) detections.span_length[position] = 0;
  }
}

struct ErrorRules {
  const i64* gt_id;  // [G] ascending in the order given
  i64 criterion;
  f64 foreground;
  f64 background;
};

// Two GTs share an id where strict parity has loaded one annotation twice.
DEVICE bool is_given_before(const ErrorRules& rules, i32 gt, i32 other) {
  const i64* id = rules.gt_id;
  return id[gt] < id[other] || (id[gt] == id[other] && gt < other);
}

// A category column repeats the detection's own where there is no GT to name.
struct Diagnoses {
  u8* diagnosis;         // [N] by ranked row, as are the next three
  i32* blamed_category;  // of the GT that a wrong-class error is about
  i32* paired_category;
  f64* finder_score;
  i32* blamed;          // [N] by position: the GT that its error is about, or -1
  i32* narrowed_first;  // [N] by position: where its span begins once it is narrowed
  u64* first_claim;     // [G] zeroed: the complement of the first position whose error is about the GT
};

// The most similar of some GTs. Similarities that are not negative order as their bits do, once -0
// has been made 0.
struct Nearest {
  i32 gt = -1;
  i64 bits = -1;

  DEVICE void replace_if(bool nearer, i32 other, f64 value) {
    gt = nearer ? other : gt;
    bits = nearer ? bits_of(value) : bits;
  }
  DEVICE bool equals(f64 value) const { return bits == (i64)bits_of(value + 0.0); }
  DEVICE bool exceeds(f64 value) const { return bits > (i64)bits_of(value + 0.0); }
  DEVICE bool reaches(f64 value) const { return bits >= (i64)bits_of(value + 0.0); }
};

// The tests come in TIDE's order, and the GT given first wins equal similarity. The span is narrowed to the
// GTs that the detection might match across classes.
template <typename Source>
DEVICE void diagnose(const ByScore& detections, const ErrorRules& rules, const GroundTruth& ground_truth,
                     const Grid& grid, const Source& source, const Diagnoses& out, i64 position) {
  const i32 row = detections.row[position];
  const i32 category = detections.ranked.category[row];
  const i32 first = detections.span_first[position];
  const i64 criterion = rules.criterion;
  const auto similarity = similarities_of(source, ground_truth, position,
                                          {first, first + detections.span_length[position]}, rules.background);
  Nearest own, other;
  Span matchable = NO_SPAN;
  similarity.each([&](i32 position) {
    const i32 gt = similarity.gt(position);
    const f64 value = similarity.to(position) + 0.0;
    const bool counts = (value >= rules.background) & size_counts_at(grid, ground_truth.size[gt], criterion);
    const bool same_class = ground_truth.category[gt] == category;
    const bool wins_own_tie = own.equals(value) && gt < own.gt;  // A class keeps its given order.
    const bool wins_other_tie = other.equals(value) && other.gt >= 0 && is_given_before(rules, gt, other.gt);
    own.replace_if(counts & same_class & (!own.reaches(value) | wins_own_tie), gt, value);
    other.replace_if(counts & !same_class & (!other.reaches(value) | wins_other_tie), gt, value);
    extend(matchable, position, value >= rules.foreground);
  });
  out.narrowed_first[position] = minimum(matchable.first, matchable.end);
  detections.span_length[position] = maximum(matchable.end - matchable.first, 0);

  const Stored& ranked = detections.ranked;
  const bool found = flag_at(grid, ranked.matched, row, criterion) && !flag_at(grid, ranked.ignored, row, criterion);
  ErrorType type = BACKGROUND;
  if (found || !is_scored(detections, row))
    type = NO_ERROR;
  else if (own.gt >= 0 && !own.exceeds(rules.foreground))
    type = WRONG_PLACE;
  else if (other.reaches(rules.foreground))
    type = WRONG_CLASS;
  else if (own.gt >= 0)
    type = DUPLICATE;
  else if (other.exceeds(rules.background))
    type = WRONG_BOTH;
  out.diagnosis[row] = type;
  out.blamed[position] = type == WRONG_PLACE ? own.gt : type == WRONG_CLASS ? other.gt : -1;
}

KERNEL(diagnose_boxes, ByScore detections, ErrorRules rules, GroundTruth ground_truth, Grid grid, BoxIous similarities,
       Diagnoses out) {
  FOR_EACH(position) diagnose(detections, rules, ground_truth, grid, similarities, out, position);
}

KERNEL(diagnose_pairs, ByScore detections, ErrorRules rules, GroundTruth ground_truth, Grid grid, Pairs similarities,
       Diagnoses out) {
  FOR_EACH(position) diagnose(detections, rules, ground_truth, grid, similarities, out, position);
}

// Names the categories, and lets each wrong-class or wrong-position error claim the GT that it is about.
KERNEL(name_categories, ByScore detections, ErrorRules rules, GroundTruth ground_truth, Grid grid,
       const i32* __restrict__ partner,  // [N] by position, from matching without regard to class
       Diagnoses out) {
  FOR_EACH(position) {
    const i32 row = detections.row[position];
    const i32 blamed = out.blamed[position];
    out.blamed_category[row] = out.paired_category[row] = detections.ranked.category[row];
    out.finder_score[row] = infinity();
    if (blamed >= 0) {
      out.blamed_category[row] = ground_truth.category[blamed];
      atomic_max(&out.first_claim[blamed], ~(u64)position);
    }
    if (partner[position]) {
      const i32 paired = partner[position] - 1;
      out.paired_category[row] = ground_truth.category[paired];
      out.diagnosis[row] |= size_counts_at(grid, ground_truth.size[paired], rules.criterion) ? PAIRED : ABSORBED;
    }
  }
}

// The first claim on a GT is fixable if nothing found the GT. Otherwise it notes the finder's score, since a threshold
// above that score makes it fixable too. There is one item per GT.
KERNEL(mark_fixable, const i32* __restrict__ row,
       const i32* __restrict__ gt_matched_by,  // [G] 1 + the ranked row that found it within its class, or 0
       const f64* __restrict__ score,          // [N] by ranked row
       Diagnoses out) {
  FOR_EACH(gt) {
    if (!out.first_claim[gt]) continue;
    const i32 claimant = row[~out.first_claim[gt]];
    if (gt_matched_by[gt])
      out.finder_score[claimant] = score[gt_matched_by[gt] - 1];
    else
      out.diagnosis[claimant] |= FIXABLE;
  }
}
