// Says why each detection of a batch is no true positive, from its similarity to the objects of every class.
#include "diagnosis.cuh"
#include "outcomes.cuh"
#include "similarities.cuh"

// A matched batch, seen again by image and descending score. A place in that order lies in the same image as the
// ranked row of the same number.
struct Suspects {
  Stored ranked;
  i32* row;               // [N] the ranked row at each place
  i64 cap;
  i64 set_aside;          // LVIS' category for detections that are not scored
  const i32* span_first;  // [N] by place, over all of the image's objects
  i32* span_length;
};

DEVICE bool is_suspect(const Suspects& suspects, i32 row) {
  return suspects.ranked.rank[row] < suspects.cap && suspects.ranked.category[row] != suspects.set_aside;
}

// Fills `row`, ranks the places within their images, and empties the spans of those that are not scored.
KERNEL(line_up_suspects, Suspects suspects,
       const i32* __restrict__ by_score,    // [N] the given row at each place
       const i32* __restrict__ ranked_row,  // of each given row
       i32* __restrict__ rank_in_image) {   // [N]
  const i32* image = suspects.ranked.image;
  i64 first = -1;
  FOR_EACH(at) {
    if (first < 0 || image[first] != image[at])
      first = at - first_not_near(0, at, [&](i64 back) { return image[at - 1 - back] == image[at]; });
    rank_in_image[at] = at - first;
    if (!is_suspect(suspects, suspects.row[at] = ranked_row[by_score[at]])) suspects.span_length[at] = 0;
  }
}

struct Evidence {
  const u64* taken;       // [G, W] from matching within classes
  const i64* object_id;   // [G] ascending in the order given
  i64 lane;
  f64 foreground;
  f64 background;
};

// Two objects share an id where strict parity has loaded one annotation twice.
DEVICE bool is_given_before(const Evidence& evidence, i32 object, i32 other) {
  const i64* id = evidence.object_id;
  return id[object] < id[other] || (id[object] == id[other] && object < other);
}

// A category column repeats the detection's own where there is no object to name.
struct Diagnoses {
  u8* diagnosis;         // [N] by ranked row, as are the next two
  i32* blamed_category;  // of the object that a wrong-class error is about
  i32* paired_category;
  i32* blamed;           // [N] by place: the object that its error is about, or -1
  i32* narrowed_first;   // [N] by place: where its span begins once it is narrowed
  u64* first_claim;      // [G] zeroed: the complement of the first place whose fix would find the object
};

// The most similar of some objects. Similarities that are not negative order as their bits do, once -0
// has been made 0.
struct Nearest {
  i32 object = -1;
  i64 bits = -1;

  DEVICE void replace_if(bool nearer, i32 other, f64 value) {
    object = choose(nearer, other, object), bits = choose<i64>(nearer, bits_of(value), bits);
  }
  DEVICE bool equals(f64 value) const { return bits == (i64)bits_of(value + 0.0); }
  DEVICE bool exceeds(f64 value) const { return bits > (i64)bits_of(value + 0.0); }
  DEVICE bool reaches(f64 value) const { return bits >= (i64)bits_of(value + 0.0); }
};

// The tests come in TIDE's order, and the object given first wins equal similarity. The span is narrowed to the
// objects that the detection might match across classes.
template <typename Source>
DEVICE void diagnose(const Suspects& suspects, const Evidence& evidence, const Objects& objects, const Grid& grid,
                     const Source& source, const Diagnoses& out, i64 at) {
  const i32 row = suspects.row[at], category = suspects.ranked.category[row], first = suspects.span_first[at];
  const i64 lane = evidence.lane;
  const auto similarity =
      similarities_of(source, objects, at, {first, first + suspects.span_length[at]}, evidence.background);
  Nearest own, other;
  Span matchable = NO_SPAN;
  similarity.each([&](i32 place) {
    const i32 object = similarity.object(place);
    const f64 value = similarity.to(place) + 0.0;
    const bool counts = (value >= evidence.background) & size_in_lane(grid, objects.size[object], lane);
    const bool same_class = objects.category[object] == category;
    const bool wins_own_tie = own.equals(value) && object < own.object;  // a class keeps its given order
    const bool wins_other_tie = other.equals(value) && other.object >= 0 && is_given_before(evidence, object, other.object);
    own.replace_if(counts & same_class & (!own.reaches(value) | wins_own_tie), object, value);
    other.replace_if(counts & !same_class & (!other.reaches(value) | wins_other_tie), object, value);
    extend(matchable, place, value >= evidence.foreground);
  });
  out.narrowed_first[at] = smaller(matchable.first, matchable.end);
  suspects.span_length[at] = larger(matchable.end - matchable.first, 0);

  const Stored& ranked = suspects.ranked;
  const bool found = flag_in_lane(grid, ranked.matched, row, lane) & !flag_in_lane(grid, ranked.ignored, row, lane);
  i32 type = choose<i32>(other.exceeds(evidence.background), WRONG_BOTH, BACKGROUND);  // the last test first
  type = choose<i32>(own.object >= 0, DUPLICATE, type);
  type = choose<i32>(other.reaches(evidence.foreground), WRONG_CLASS, type);
  type = choose<i32>((own.object >= 0) & !own.exceeds(evidence.foreground), WRONG_PLACE, type);
  type = choose<i32>(is_suspect(suspects, row) & !found, type, NO_ERROR);
  out.diagnosis[row] = type;
  out.blamed[at] = choose(type == WRONG_PLACE, own.object, choose(type == WRONG_CLASS, other.object, -1));
}

KERNEL(diagnose_boxes, Suspects suspects, Evidence evidence, Objects objects, Grid grid, BoxIous ious, Diagnoses out) {
  FOR_EACH(at) diagnose(suspects, evidence, objects, grid, ious, out, at);
}

KERNEL(diagnose_pairs, Suspects suspects, Evidence evidence, Objects objects, Grid grid, Pairs pairs, Diagnoses out) {
  FOR_EACH(at) diagnose(suspects, evidence, objects, grid, pairs, out, at);
}

// Names the categories, and lets each fixable error claim the free object that it is about.
KERNEL(name_objects, Suspects suspects, Evidence evidence, Objects objects, Grid grid,
       const i32* __restrict__ partner,  // [N] by place, from matching without regard to class
       Diagnoses out) {
  FOR_EACH(at) {
    const i32 row = suspects.row[at], blamed = out.blamed[at];
    out.blamed_category[row] = out.paired_category[row] = suspects.ranked.category[row];
    if (blamed >= 0) {
      out.blamed_category[row] = objects.category[blamed];
      const u64 taken = evidence.taken[blamed * grid.words + (evidence.lane >> 6)] >> (evidence.lane & 63) & 1;
      if (!taken) atomic_max(&out.first_claim[blamed], ~(u64)at);
    }
    if (partner[at]) {
      const i32 paired = partner[at] - 1;
      out.paired_category[row] = objects.category[paired];
      out.diagnosis[row] |= size_in_lane(grid, objects.size[paired], evidence.lane) ? PAIRED : ABSORBED;
    }
  }
}

// One item per object.
KERNEL(mark_fixable, const i32* __restrict__ row, Diagnoses out) {
  FOR_EACH(object) if (out.first_claim[object]) out.diagnosis[row[~out.first_claim[object]]] |= FIXABLE;
}
