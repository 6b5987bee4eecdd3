// Error analysis from the stored diagnoses: the rows that TIDE's fixes reweight, and the confusion matrix.
#include "common/chunks.cuh"
#include "common/groups.cuh"
#include "common/outcomes.cuh"
#include "instances/error_types.cuh"

// A row's kind is its error type if it is a false positive, and NO_ERROR if a true one. The others are these plus the
// error type: a detection that is ignored, and the true positive that a fixable error would become.
enum ErrorKind { IGNORED_KINDS = 6, FIXED_KINDS = 12, ERROR_KINDS = 15 };

// A GT counts as not found if its finder is below the least score. A finder's score of NaN was not recorded.
KERNEL(flag_fixable, Judged rows, const u8* __restrict__ diagnosis, const i32* __restrict__ blamed_category,
       const f64* __restrict__ finder_score, u8* __restrict__ fixable,
       u32* __restrict__ unrecorded) {  // [1] zeroed
  FOR_EACH(row) {
    const bool counts = is_scored(rows, row) && blamed_category[row] < rows.categories;
    fixable[row] = counts && (diagnosis[row] & FIXABLE || finder_score[row] < min_score_of(rows, blamed_category[row]));
    if (counts && finder_score[row] != finder_score[row] && !atomic_load(unrecorded)) atomic_or(unrecorded, 1u);
  }
}

// The columns of a store with one criterion. Its `rank` and `ignored` are all 0.
struct ErrorRows {
  i32* image;
  i32* category;  // K for a row that is not scored.
  f64* score;
  u16* size;
  u8* matched;
  i32* kind;
};

// Lists the stored rows, and after them a fixed copy of each fixable one. There is one item for each.
KERNEL(list_error_rows, Judged rows, Grid grid, i64 criterion, const u8* __restrict__ diagnosis,
       const i32* __restrict__ blamed_category, i64 stored, const i32* __restrict__ fixable, i64 size_inside,
       ErrorRows out) {
  FOR_EACH(listed) {
    const bool fixed = listed >= stored;
    const i64 row = fixed ? fixable[listed - stored] : listed;
    const int outcome = fixed ? (u8)TRUE_POSITIVE : outcome_of(rows, grid, row, criterion);
    const int type = diagnosis[row] & ERROR_TYPE_BITS;
    out.image[listed] = rows.image[row];
    out.category[listed] = outcome == UNSCORED ? rows.categories : fixed ? blamed_category[row] : rows.category[row];
    out.score[listed] = rows.score[row];
    out.size[listed] = outcome == FALSE_POSITIVE ? size_inside : 0;
    out.matched[listed] = outcome == TRUE_POSITIVE;
    out.kind[listed] = type + (fixed ? FIXED_KINDS : outcome == NOT_COUNTED ? IGNORED_KINDS : 0);
  }
}

// `kind` is in the order of the ranking. There is one item per chunk.
GROUP_KERNEL(count_error_kinds, const i32* __restrict__ kind, Chunks chunks,
             u32* __restrict__ counts) {  // [K, ERROR_KINDS] zeroed
  Chunk chunk = {-1};
  FOR_EACH_GROUP(index) {
    seek_chunk(chunks, index, chunk);
    u32 own[ERROR_KINDS] = {};
    for (i64 position = chunk.begin + lane(); position < chunk.end; position += LANES) ++own[kind[position]];
    for (int each = 0; each < ERROR_KINDS && chunk.begin < chunk.end; ++each) {
      const u32 count = group_sum(own[each]);
      if (count && lane() == 0) atomic_add(&counts[chunk.category * ERROR_KINDS + each], count);
    }
  }
}

// The last row is for detections without a GT. Those come in runs of one class, which are added at once.
KERNEL(count_confusions, Judged rows, Grid grid, i64 criterion, const u8* __restrict__ diagnosis,
       const i32* __restrict__ paired_category, u32* __restrict__ counts) {  // [K + 1, K + 1] zeroed
  i64 current = 0;
  u32 run = 0;
  FOR_EACH(row) {
    const bool paired = diagnosis[row] & PAIRED;
    if (!is_scored(rows, row) || diagnosis[row] & ABSORBED) continue;
    if (!paired && !size_counts_at(grid, rows.size[row], criterion)) continue;
    const i64 entry = (paired ? paired_category[row] : rows.categories) * (rows.categories + 1) + rows.category[row];
    if (entry != current && run) atomic_add(&counts[current], run);
    run = entry == current ? run + 1 : 1;
    current = entry;
  }
  if (run) atomic_add(&counts[current], run);
}
