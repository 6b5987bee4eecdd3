// A summary figure under each of many weightings, to the last bit of np.mean, so that the curves stay on the device.
//
// NumPy sums in blocks. It halves a block, at a multiple of 8, until no part has more than 128 terms. Here every block
// is a full tree of 2^depth leaves: a part that needs no more halving goes to its leftmost leaf, and the others add 0.
#include "common/prelude.cuh"

// A figure's terms: for each listed row, the listed categories that have objects.
struct Terms {
  const f64* values;  // [rows, K, B]
  i64 categories;     // K
  i64 weightings;     // B
  const i32* rows;
  i64 row_count;
  i32* defined;        // [listed categories, B]
  i32* defined_count;  // [B]
};

struct SumTree {
  i64 block;  // terms
  i64 blocks;
  i64 depth;
  f64* leaves;  // [blocks, 2^depth, B]
};

// One item per weighting.
KERNEL(list_defined, Terms terms, const i32* __restrict__ listed, i64 count, const u32* __restrict__ objects) {
  FOR_EACH(b) {
    i64 defined = 0;
    for (i64 at = 0; at < count; ++at)
      if (objects[listed[at] * terms.weightings + b]) terms.defined[defined++ * terms.weightings + b] = listed[at];
    terms.defined_count[b] = defined;
  }
}

// One item per (block, leaf, weighting).
KERNEL(sum_leaves, Terms terms, SumTree tree) {
  FOR_EACH(item) {
    const i64 b = item % terms.weightings, leaf = item / terms.weightings, width = terms.defined_count[b];
    i64 first = (leaf >> tree.depth) * tree.block, count = minimum(tree.block, terms.row_count * width - first);
    for (i64 level = tree.depth; level--;) {
      const i64 left = count > 128 ? count / 16 * 8 : count;
      if (leaf >> level & 1)
        first += left, count -= left;
      else
        count = left;
    }
    f64 sum = 0;
    if (count > 0) {
      i64 row = first / width, place = first % width;
      const auto next_term = [&] {
        if (place == width) place = 0, ++row;
        const i64 category = terms.defined[place++ * terms.weightings + b];
        return terms.values[(terms.rows[row] * terms.categories + category) * terms.weightings + b];
      };
      f64 lanes[8] = {};
      for (i64 round = 0; round < count / 8; ++round)
        for (f64& lane : lanes) lane += next_term();
      sum = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
      for (i64 leftover = 0; leftover < count % 8; ++leftover) sum += next_term();
    }
    tree.leaves[item] = sum;
  }
}

// The mean, or NaN without terms. One item per weighting.
KERNEL(join_leaves, Terms terms, SumTree tree, f64* __restrict__ means) {
  FOR_EACH(b) {
    f64 sum = 0, pending[32];  // the finished left half at each level
    for (i64 block = 0; block < tree.blocks; ++block) {
      for (i64 leaf = 0; leaf < 1ll << tree.depth; ++leaf) {
        f64 part = tree.leaves[((block << tree.depth) + leaf) * terms.weightings + b];
        int level = 0;
        for (; leaf >> level & 1; ++level) part = pending[level] + part;
        pending[level] = part;
      }
      sum += pending[tree.depth];
    }
    means[b] = terms.defined_count[b] ? sum / (terms.row_count * terms.defined_count[b]) : not_a_number();
  }
}
