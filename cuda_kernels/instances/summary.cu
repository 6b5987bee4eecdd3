// Takes the figures' means to the last bit of np.mean, so that the curves can stay on the device.
//
// NumPy sums in blocks. It halves a block, at a multiple of 8, until no part has more than 128 terms. Here every block
// is a full tree of 2^depth leaves: a part that needs no more halving goes to its leftmost leaf, and the others add 0.
#include "common/groups.cuh"

// A figure's terms are, for each of its rows, those of its categories that have GTs. Both are ranges of `lists`.
struct Mean {
  i64 of_recall;      // If not, it is of precision.
  i64 column;         // Its values are in this column of that array. Weighting b has them b columns further on.
  i64 recall_column;  // This column of the recall is -1 for the categories without GTs.
  i64 first_row;
  i64 rows;
  i64 first_category;
  i64 categories;
  i64 first_leaf;
  i64 blocks;
  i64 depth;
};

struct Means {
  i64 count;  // F
  const Mean* each;
  const i32* lists;
  i64 block_terms;
  i64 weightings;     // B
  i64 categories;     // K
  const f64* recall;  // [T, K, recall_columns]
  i64 recall_columns;
  OPTIONAL const f64* precision;  // [T * R, K, precision_columns]
  i64 precision_columns;
  i64 most_categories;  // No figure lists more.
  i32* defined;         // [F, B, 1 + most_categories] how many of them have GTs, and then which
  f64* leaves;          // [all the figures' leaves, B]
};

DEVICE i32* defined_of(const Means& means, i64 figure, i64 weighting) {
  return means.defined + (figure * means.weightings + weighting) * (1 + means.most_categories);
}

// There is one item per (figure, weighting).
GROUP_KERNEL(list_defined, Means means) {
  FOR_EACH_GROUP(item) {
    const i64 weighting = item % means.weightings;
    const Mean mean = means.each[item / means.weightings];
    i32* defined = defined_of(means, item / means.weightings, weighting);
    i32 count = 0;
    for (i64 listed = lane(); listed - lane() < mean.categories; listed += LANES) {
      const i32 category = listed < mean.categories ? means.lists[mean.first_category + listed] : -1;
      const bool has_gts =
          category >= 0 && means.recall[category * means.recall_columns + mean.recall_column + weighting] >= 0;
      const u32 votes = ballot(has_gts);
      if (has_gts) defined[1 + count + votes_before(votes)] = category;
      count += count_bits(votes);
    }
    if (lane() == 0) defined[0] = count;
  }
}

const int LEAF_TERMS = 128;

// A figure's terms in one weighting: term r * width + c is `values[rows[r] * row_stride + categories[c] * stride]`.
struct Terms {
  const f64* values;
  const i32* rows;
  i64 row_stride;
  const i32* categories;
  i64 stride;
  i64 width;
};

// Reads one sharer's part of the terms from `first` on, which the sharers take in turn.
template <int SHARERS>
class TermReader {
 public:
  DEVICE TermReader(const Terms& terms, i64 first)
      : terms(terms),
        row_index(first / terms.width - 1),
        position(first % terms.width + terms.width + sharer<SHARERS>()) {}

  DEVICE f64 next() {
    if (position >= terms.width) {
      do {
        position -= terms.width;
        ++row_index;
      } while (SHARERS > 1 && position >= terms.width);  // Only a step of several terms can pass a whole row.
      row = terms.values + terms.rows[row_index] * terms.row_stride;
    }
    const i64 category = terms.categories[position];
    position += SHARERS;
    return row[category * terms.stride];
  }

 private:
  const Terms terms;
  i64 row_index;
  i64 position;  // From the start of that row. It may lie beyond its end.
  const f64* row = nullptr;
};

// NumPy adds eight strided sums in pairs, and then the leftovers in order. A sharer without a term gives 0.
template <int SHARERS>
DEVICE f64 sum_terms(const Terms& terms, i64 first, int count) {
  const int SUMS = SHARERS == 1 ? 8 : 1;  // of the eight, in each sharer
  // Each reads this many terms before any is added. A group so has all the loads of a leaf under way together.
  const int READ_AT_ONCE = SHARERS == 1 ? 8 : LEAF_TERMS / SHARERS;
  const int self = sharer<SHARERS>();
  const int in_eights = count & -8;
  f64 sums[SUMS] = {};
  TermReader<SHARERS> reader(terms, first);
#pragma unroll 1
  for (int left = in_eights; left > 0; left -= SHARERS * READ_AT_ONCE) {
    f64 own[READ_AT_ONCE];
#pragma unroll
    for (int n = 0; n < READ_AT_ONCE; ++n) own[n] = (n * SHARERS + self) / 8 * 8 < left ? reader.next() : 0;
#pragma unroll
    for (int term = 0; term < SHARERS * READ_AT_ONCE; term += 8)
      for (int n = 0; n < SUMS; ++n)
        sums[n] += from_sharer<SHARERS>(own[term / SHARERS + n], term % SHARERS + self % 8);
  }
  for (int distance = 1; distance < SUMS; distance *= 2)
    for (int n = 0; n < SUMS; n += 2 * distance) sums[n] += sums[n + distance];
  f64 sum = group_sum<8 / SUMS>(sums[0]);
  if (in_eights == count) return sum;
  TermReader<SHARERS> leftovers(terms, first + in_eights);
#pragma unroll 1
  for (int left = count - in_eights; left > 0; left -= SHARERS) {
    const f64 own = self < left ? leftovers.next() : 0;
#pragma unroll 1
    for (int source = 0; source < minimum(left, SHARERS); ++source) sum += from_sharer<SHARERS>(own, source);
  }
  return sum;
}

// There is one item per (leaf, weighting). `figure` is that of this thread's previous item, or 0.
template <int SHARERS>
DEVICE void sum_leaf(const Means& means, i64 item, i64& figure) {
  const i64 weighting = item % means.weightings;
  const auto has_begun = [&](i64 later) { return means.each[later].first_leaf * means.weightings <= item; };
  if (figure + 1 < means.count && has_begun(figure + 1))
    figure = partition_point(figure + 2, means.count, has_begun) - 1;
  const Mean mean = means.each[figure];
  const i64 leaf = item / means.weightings - mean.first_leaf;
  const i32* defined = defined_of(means, figure, weighting);
  const i64 width = *defined++;
  i64 first = (leaf >> mean.depth) * means.block_terms;
  i64 count = minimum(means.block_terms, mean.rows * width - first);
  for (i64 level = mean.depth; level--;) {
    const i64 left = count > LEAF_TERMS ? count / 16 * 8 : count;
    const bool goes_right = leaf >> level & 1;
    first += goes_right ? left : 0;
    count = goes_right ? count - left : left;
  }
  f64 sum = 0;
  if (count > 0) {
    const i64 columns = mean.of_recall ? means.recall_columns : means.precision_columns;
    const f64* values = (mean.of_recall ? means.recall : means.precision) + mean.column + weighting;
    const Terms terms = {values, means.lists + mean.first_row, means.categories * columns, defined, columns, width};
    sum = sum_terms<SHARERS>(terms, first, count);
  }
  if (sharer<SHARERS>() == 0) means.leaves[item] = sum;
}

KERNEL(sum_leaves, Means means) {
  i64 figure = 0;
  FOR_EACH(item) sum_leaf<1>(means, item, figure);
}

GROUP_KERNEL(sum_few_leaves, Means means) {
  i64 figure = 0;
  FOR_EACH_GROUP(item) sum_leaf<LANES>(means, item, figure);
}

// Each lane joins a subtree, and then the group joins those. There is one item per (figure, weighting).
GROUP_KERNEL(join_leaves, Means means, f64* __restrict__ results) {  // [F, B] NaN without terms
  FOR_EACH_GROUP(item) {
    const i64 weighting = item % means.weightings;
    const Mean mean = means.each[item / means.weightings];
    const i64 leaves = 1ll << mean.depth;
    const i64 share = maximum<i64>(leaves / LANES, 1);
    f64 sum = 0;
    for (i64 block = 0; block < mean.blocks; ++block) {
      const i64 first = mean.first_leaf + block * leaves + lane() * share;
      f64 left_halves[32];  // the finished one at each level
      f64 part = 0;
#pragma unroll 1
      for (i64 leaf = 0; leaf < share && lane() < leaves; ++leaf) {
        part = means.leaves[(first + leaf) * means.weightings + weighting];
        int level = 0;
        for (; leaf >> level & 1; ++level) part = left_halves[level] + part;
        left_halves[level] = part;
      }
      sum += group_sum(part);
    }
    const i64 terms = mean.rows * *defined_of(means, item / means.weightings, weighting);
    if (lane() == 0) results[item] = terms ? sum / terms : not_a_number();
  }
}
