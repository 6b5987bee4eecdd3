// The CPU's stable order by key columns: a radix sort that works from the major key down, so that it soon runs within
// the cache, reads a minor key only among ties, and leaves rows that are already in order alone.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "../keys.cuh"
#include "threads.hpp"

class Sorter {
 public:
  Sorter(const Key* keys, i64 key_count, i64 rows, i64 threads, i32* order, u64* scratch)
      : keys(keys), key_count(key_count), threads(threads), order(order), values(scratch), spare(scratch + rows),
        largest_task(std::max<i64>(1 << 15, std::min<i64>(1 << 19, rows / (2 * threads)))) {
    std::vector<Range> tasks;
    split({0, rows, 0}, true, tasks);
    // Neighbouring ranges are handed out together, the largest bundles first.
    std::vector<std::pair<size_t, size_t>> bundles;
    for (size_t first = 0, last = 0; last < tasks.size();)
      if (++last == tasks.size() || tasks[last].end - tasks[first].begin > 1 << 13)
        bundles.emplace_back(first, last), first = last;
    const auto size = [&](const auto& bundle) { return tasks[bundle.second - 1].end - tasks[bundle.first].begin; };
    std::stable_sort(bundles.begin(), bundles.end(), [&](auto a, auto b) { return size(a) > size(b); });
    run_tasks(bundles.size(), threads, [&](i64 bundle) {
      for (size_t task = bundles[bundle].first; task < bundles[bundle].second; ++task) sort(tasks[task]);
    });
  }

 private:
  // Positions [begin, end) of the order, whose rows tie on every key before `key`.
  struct Range {
    i64 begin, end, key;
  };

  struct Spread {
    u64 lowest = ~0ull, highest = 0;
    bool ascending = true;
  };

  static int bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

  // Reads the range's key into `values`.
  Spread gather(const Range& range) {
    const Key key = keys[range.key];
    Spread spread;
    const auto read_all = [&](auto read) {
      for (i64 at = range.begin; at < range.end; ++at) {
        const u64 value = values[at] = read(order[at]);
        spread.ascending &= value >= spread.highest;
        spread.lowest = smaller(spread.lowest, value);
        spread.highest = larger(spread.highest, value);
      }
    };
    if (key.scores) read_all([&](i32 row) { return score_key(key.scores[row], key.bits); });
    else read_all([&](i32 row) { return index_key(key.indices[row], key.bits); });
    return spread;
  }

  // Cuts a range, on all threads, into tasks small enough for one. The first call also numbers the rows.
  void split(const Range& range, bool first_call, std::vector<Range>& tasks) {
    const i64 length = range.end - range.begin;
    if (range.key == key_count || length <= largest_task) {
      if (first_call) std::iota(order, order + length, 0);
      if (range.key < key_count && length > 1) tasks.push_back(range);
      return;
    }
    const i64 parts = std::min(threads, length >> 14);
    const auto part_of = [&](i64 part) {
      return Range{range.begin + length * part / parts, range.begin + length * (part + 1) / parts, range.key};
    };
    std::vector<Spread> spreads(parts);
    run_tasks(parts, threads, [&](i64 part) {
      const Range own = part_of(part);
      if (first_call) std::iota(order + own.begin, order + own.end, own.begin);
      spreads[part] = gather(own);
    });
    Spread all;
    for (const Spread& part : spreads)
      all = {smaller(all.lowest, part.lowest), larger(all.highest, part.highest),
             all.ascending && part.ascending && part.lowest >= all.highest};

    if (all.ascending) {
      for (i64 begin = range.begin, end; begin < range.end; begin = end) {
        end = std::upper_bound(values + begin, values + range.end, values[begin]) - values;
        split({begin, end, range.key + 1}, false, tasks);
      }
      return;
    }

    const int shift = std::max(0, bit_length(all.highest - all.lowest) - 11);
    const i64 buckets = ((all.highest - all.lowest) >> shift) + 1, stride = buckets + 16;  // no shared cache lines
    std::vector<u32> places(parts * stride);
    run_tasks(parts, threads, [&](i64 part) {
      const Range own = part_of(part);
      u32* counts = &places[part * stride];
      for (i64 at = own.begin; at < own.end; ++at) ++counts[(values[at] - all.lowest) >> shift];
    });
    u32 place = range.begin;
    for (i64 bucket = 0; bucket < buckets; ++bucket)
      for (i64 part = 0; part < parts; ++part) place += std::exchange(places[part * stride + bucket], place);
    i32* const previous = (i32*)spare;
    if (!first_call)
      run_tasks(parts, threads, [&](i64 part) {
        const Range own = part_of(part);
        std::copy(order + own.begin, order + own.end, previous + own.begin);
      });
    run_tasks(parts, threads, [&](i64 part) {
      const Range own = part_of(part);
      u32* next = &places[part * stride];
      for (i64 at = own.begin; at < own.end; ++at)
        order[next[(values[at] - all.lowest) >> shift]++] = first_call ? at : previous[at];
    });
    for (i64 bucket = 0, begin = range.begin; bucket < buckets; ++bucket) {
      const i64 end = places[(parts - 1) * stride + bucket];
      split({begin, end, range.key + (shift == 0)}, false, tasks);
      begin = end;
    }
  }

  bool precedes(i32 a, i32 b, i64 key) const {
    for (; key < key_count; ++key) {
      const u64 key_a = key_of(keys[key], a), key_b = key_of(keys[key], b);
      if (key_a != key_b) return key_a < key_b;
    }
    return false;
  }

  bool in_order(const Range& range) const {
    for (i64 at = range.begin + 1; at < range.end; ++at)
      if (precedes(order[at], order[at - 1], range.key)) return false;
    return true;
  }

  // Finishes a range on this thread.
  void sort(const Range& range) {
    const i64 length = range.end - range.begin;
    if (range.key == key_count) return;
    if (length <= 12) {
      for (i64 at = range.begin + 1; at < range.end; ++at)
        for (i64 to = at; to > range.begin && precedes(order[to], order[to - 1], range.key); --to)
          std::swap(order[to], order[to - 1]);
      return;
    }
    // Detectors emit their best boxes first, so a stable pass on this key often settles the last one too.
    const bool settles = range.key + 1 == key_count ||
                         (range.key + 2 == key_count && keys[range.key + 1].scores &&
                          in_order({range.begin, range.end, range.key + 1}));
    const Spread spread = gather(range);
    const int span = bit_length(spread.highest - spread.lowest);
    const u64* sorted = values;
    int dropped = 0, row_bits = 0;
    if (!spread.ascending) {
      // Sort on the leading bits, packed above the row. The rest is read only for rows that tie on those.
      const int widest = std::min(11, bit_length(length) + 1);
      const int bits = std::min({span, 32, 2 * bit_length(length) + 4});
      const int passes = (bits + widest - 1) / widest, digit = (bits + passes - 1) / passes;
      dropped = span - bits, row_bits = 32;
      for (i64 at = range.begin; at < range.end; ++at)
        values[at] = (values[at] - spread.lowest) >> dropped << 32 | (u32)order[at];
      u64 *from = values, *to = spare;
      for (int pass = 0; pass < passes; ++pass, std::swap(from, to))
        counting_pass(from + range.begin, to + range.begin, length, 32 + pass * digit, digit);
      for (i64 at = range.begin; at < range.end; ++at) order[at] = (i32)from[at];
      sorted = from;
    }
    if (settles && !dropped) return;
    for (i64 begin = range.begin, end; begin < range.end; begin = end) {
      for (end = begin + 1; end < range.end && sorted[end] >> row_bits == sorted[begin] >> row_bits;) ++end;
      if (end - begin > 1) sort({begin, end, range.key + !dropped});
    }
  }

  static __attribute__((noinline)) void counting_pass(const u64* from, u64* to, i64 length, int shift, int bits) {
    u32 places[1 << 11];
    const u64 mask = (1 << bits) - 1;
    std::fill_n(places, mask + 1, 0);
    for (i64 at = 0; at < length; ++at) ++places[from[at] >> shift & mask];
    std::exclusive_scan(places, places + mask + 1, places, 0u);
    for (i64 at = 0; at < length; ++at) to[places[from[at] >> shift & mask]++] = from[at];
  }

  const Key* const keys;
  const i64 key_count, threads;
  i32* const order;
  u64 *const values, *const spare;  // [rows] each; a range uses only its own positions
  const i64 largest_task;
};
