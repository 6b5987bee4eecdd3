// The CPU's stable order by key columns: a radix sort that works from the major key down, so that it soon runs within
// the cache, reads a minor key only among ties, and leaves rows that are already in order alone.
#pragma once

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "common/keys.cuh"
#include "threads.hpp"

class Sorter {
 public:
  Sorter(const Key* keys, i64 key_count, i64 rows, Threads threads, i32* order, u64* carried)
      : keys(keys),
        key_count(key_count),
        threads(threads),
        order(order),
        carried(carried),
        largest_task(std::clamp<i64>(rows / threads.count, 1 << 15, 1 << 20)) {
    if (rows <= largest_task) {
      std::iota(order, order + rows, 0);
      tasks.push_back({0, rows, 0});
    } else {
      split_rows(rows);
    }
    finish_tasks();
  }

 private:
  // A pass sorts on so many bits at most, so that its counters stay in the cache.
  static constexpr int WIDEST_DIGIT = 11;

  // Positions [begin, end) of the order, whose rows tie on every key before `key`.
  struct Range {
    i64 begin, end, key;
    bool is_carried = false;  // whether the same positions of `carried` hold that key
    i64 length() const { return end - begin; }
  };

  // Unordered values end this within a few steps.
  template <typename Value>
  static bool ascending(Value value, i64 begin, i64 end) {
    bool so_far = true;
    for (i64 block = begin + 1; so_far && block < end; block += 32) {
      int falls = 0;
      for (i64 at = block; at < std::min(end, block + 32); ++at) falls |= value(at) < value(at - 1);
      so_far = !falls;
    }
    return so_far;
  }

  static int bit_length(u64 value) { return 64 - std::countl_zero(value); }

  // Rows whose major key is -1 are of no interest, so they need no order among themselves.
  bool is_unwanted(const Range& range) const {
    return range.key > 0 && keys[0].indices && keys[0].indices[order[range.begin]] == -1;
  }

  bool is_settled(const Range& range) const { return range.length() < 2 || range.key == key_count; }

  // Calls `use` with a function from a row to its key, so that the kind of key is not asked for each row.
  template <typename Use>
  auto with_key(i64 index, Use use) const {
    const Key key = keys[index];
    return key.scores ? use([key](i64 row) { return score_key(key.scores[row], key.bits); })
                      : use([key](i64 row) { return index_key(key.indices[row], key.bits); });
  }

  // The same with a function from a place in the range to its key.
  template <typename Use>
  auto with_values(const Range& range, Use use) const {
    if (range.is_carried) return use([values = carried + range.begin](i64 at) { return values[at]; });
    const i32* const rows = order + range.begin;
    return with_key(range.key, [&](auto key) { return use([=](i64 at) { return key(rows[at]); }); });
  }

  i64 part_count(const Range& range) const { return std::min(threads.count, range.length() >> 14); }

  template <typename Run>
  void in_parts(const Range& range, Run run) const {
    const i64 parts = part_count(range);
    run_tasks(parts, threads,
              [&](i64 part) { run(part, range.length() * part / parts, range.length() * (part + 1) / parts); });
  }

  // Rows still in their given order need no copy of their keys.
  void split_rows(i64 rows) {
    with_key(0, [&](auto key) { split({0, rows, 0}, key, [](i64 row) { return (i32)row; }); });
  }

  // Makes tasks of a range, cutting it first if it is too much for one thread.
  void add(const Range& range) {
    if (is_settled(range) || is_unwanted(range)) return;
    if (range.length() <= largest_task) return tasks.push_back(range);
    const std::unique_ptr<u64[]> values(new u64[range.length()]);
    const std::unique_ptr<i32[]> rows(new i32[range.length()]);
    with_values(range, [&](auto value) {
      in_parts(range, [&](i64, i64 begin, i64 end) {
        for (i64 at = begin; at < end; ++at) values[at] = value(at), rows[at] = order[range.begin + at];
      });
    });
    split(range, [data = values.get()](i64 at) { return data[at]; }, [data = rows.get()](i64 at) { return data[at]; });
  }

  // One stable pass on the leading bits of a key, on all threads. `at` counts from the start of the range.
  template <typename Value, typename Row>
  void split(const Range& range, Value value, Row row) {
    const i64 parts = part_count(range);
    i32* const placed = order + range.begin;
    std::atomic<bool> is_ascending(true);
    in_parts(range, [&](i64, i64 begin, i64 end) {
      if (!ascending(value, std::max<i64>(begin - 1, 0), end)) is_ascending = false;
    });
    if (is_ascending) {
      in_parts(range, [&](i64, i64 begin, i64 end) {
        for (i64 at = begin; at < end; ++at) placed[at] = row(at);
      });
      for (i64 begin = 0, end; begin < range.length(); begin = end) {
        end = partition_point_near(begin, range.length(), [&](i64 at) { return value(at) == value(begin); });
        add({range.begin + begin, range.begin + end, range.key + 1});
      }
      return;
    }

    int span = keys[range.key].bits;  // The values share all bits above these.
    if (span > WIDEST_DIGIT) {
      std::atomic<u64> differing(0);
      in_parts(range, [&](i64, i64 begin, i64 end) {
        const u64 first = value(0);
        u64 own = 0;
        for (i64 at = begin; at < end; ++at) own |= value(at) ^ first;
        differing |= own;
      });
      span = bit_length(differing);
    }
    const int shift = std::max(0, span - WIDEST_DIGIT);
    const i64 buckets = 1 << (span - shift), stride = buckets + 16;  // no shared cache lines
    const auto bucket_of = [=](i64 at) { return value(at) >> shift & (buckets - 1); };
    std::vector<u32> places(parts * stride);
    in_parts(range, [=, &places](i64 part, i64 begin, i64 end) {
      u32* __restrict__ counts = &places[part * stride];
      for (i64 at = begin; at < end; ++at) ++counts[bucket_of(at)];
    });
    u32 place = 0;
    for (i64 bucket = 0; bucket < buckets; ++bucket)
      for (i64 part = 0; part < parts; ++part) place += std::exchange(places[part * stride + bucket], place);
    // The key that is needed next moves with each row. Fetching it afterwards would miss the cache for every one.
    const i64 next_key = range.key + (shift == 0);
    u64* const moved = carried + range.begin;
    const auto scatter = [&](auto next_value) {
      in_parts(range, [=, &places](i64 part, i64 begin, i64 end) {
        u32* __restrict__ next = &places[part * stride];
        for (i64 at = begin; at < end; ++at) {
          const u32 place = next[bucket_of(at)]++;
          placed[place] = row(at), moved[place] = next_value(at);
        }
      });
    };
    if (next_key == range.key || next_key == key_count)
      scatter(value);
    else
      with_key(next_key, [&](auto key) { scatter([=](i64 at) { return key(row(at)); }); });
    for (i64 bucket = 0, begin = 0; bucket < buckets; ++bucket) {
      const i64 end = places[(parts - 1) * stride + bucket];
      add({range.begin + std::exchange(begin, end), range.begin + end, next_key, true});
    }
  }

  // Neighbouring tasks are handed out together, the largest bundles first.
  void finish_tasks() {
    struct Bundle {
      size_t first, end;
      i64 rows;
    };
    std::vector<Bundle> bundles;
    for (size_t task = 0; task < tasks.size(); ++task) {
      if (bundles.empty() || bundles.back().rows > 1 << 13) bundles.push_back({task, task, 0});
      bundles.back().end = task + 1, bundles.back().rows += tasks[task].length();
    }
    std::stable_sort(bundles.begin(), bundles.end(), [](const Bundle& a, const Bundle& b) { return a.rows > b.rows; });
    // Each thread starts on a bundle of its own, and none that it takes later is larger.
    const i64 workers = std::min<i64>(threads.count, bundles.size());
    std::vector<std::unique_ptr<u64[]>> scratch;
    for (i64 worker = 0; worker < workers; ++worker) scratch.emplace_back(new u64[2 * bundles[worker].rows]);
    std::atomic<size_t> next(workers);
    run_tasks(workers, threads, [&](i64 worker) {
      u64* const values = scratch[worker].get();
      for (size_t bundle = worker; bundle < bundles.size(); bundle = next++)
        for (size_t task = bundles[bundle].first; task < bundles[bundle].end; ++task)
          sort(tasks[task], values, values + tasks[task].length());
    });
  }

  bool precedes(i32 a, i32 b, i64 key) const {
    for (; key < key_count; ++key) {
      const u64 key_a = key_of(keys[key], a), key_b = key_of(keys[key], b);
      if (key_a != key_b) return key_a < key_b;
    }
    return false;
  }

  static bool descending(const f64* scores, const i32* rows, i64 length) {
    bool so_far = true;
    for (i64 at = 1; at < length && (so_far || at % 16); ++at) so_far &= scores[rows[at - 1]] >= scores[rows[at]];
    return so_far;
  }

  // Finishes a range on this thread. `values` and `spare` each have room for it.
  void sort(const Range& range, u64* values, u64* spare) const {
    if (is_settled(range)) return;
    const i64 length = range.length();
    i32* const rows = order + range.begin;
    if (length <= 12) {
      for (i64 at = 1; at < length; ++at)
        for (i64 to = at; to > 0 && precedes(rows[to], rows[to - 1], range.key); --to)
          std::swap(rows[to], rows[to - 1]);
      return;
    }
    // Detectors emit their best boxes first, so a stable pass on this key often settles the scores after it too.
    const Key& last = keys[key_count - 1];
    const bool final = range.key + 1 == key_count ||
                       (range.key + 2 == key_count && last.scores && descending(last.scores, rows, length));
    const int span = with_values(range, [=](auto value) {
      const u64 first = value(0);
      u64 differing = 0;
      for (i64 at = 0; at < length; ++at) differing |= (values[at] = value(at)) ^ first;
      return bit_length(differing);
    });
    int unread_bits = 0, row_bits = 0;
    if (!ascending([=](i64 at) { return values[at]; }, 0, length)) {
      // Sort on the leading bits, packed above the row. The rest is read only for rows that tie on those.
      const int widest = std::min(WIDEST_DIGIT, bit_length(length) + 1);
      const int bits = std::min({span, 32, 2 * bit_length(length) + 4});
      const int passes = (bits + widest - 1) / widest, digit = (bits + passes - 1) / passes;
      unread_bits = span - bits, row_bits = 32;
      for (i64 at = 0; at < length; ++at) values[at] = values[at] >> unread_bits << 32 | (u32)rows[at];
      for (int pass = 0; pass < passes; ++pass, std::swap(values, spare))
        counting_pass(values, spare, length, 32 + pass * digit, digit);
      for (i64 at = 0; at < length; ++at) rows[at] = (i32)values[at];
    }
    if (final && !unread_bits) return;
    for (i64 begin = 0, end; begin + 1 < length; begin = end) {
      for (end = begin + 1; end < length && (values[end] ^ values[begin]) >> row_bits == 0;) ++end;
      const Range ties = {range.begin + begin, range.begin + end, range.key + !unread_bits};
      if (end - begin > 1 && !(range.key == 0 && is_unwanted(ties))) sort(ties, values + begin, spare + begin);
    }
  }

  // The two halves have counters of their own: a digit that repeats would otherwise wait on its own last count.
  [[gnu::noinline]] static void counting_pass(const u64* from, u64* to, i64 length, int shift, int bits) {
    u32 front[1 << WIDEST_DIGIT], back[1 << WIDEST_DIGIT];
    const u64 mask = (1 << bits) - 1;
    const i64 half = length / 2;
    std::fill_n(front, mask + 1, 0), std::fill_n(back, mask + 1, 0);
    for (i64 at = 0; at < half; ++at) ++front[from[at] >> shift & mask], ++back[from[half + at] >> shift & mask];
    back[from[length - 1] >> shift & mask] += length % 2;
    for (u32 digit = 0, place = 0; digit <= mask; ++digit)
      place += std::exchange(front[digit], place), place += std::exchange(back[digit], place);
    for (i64 at = 0; at < half; ++at) {
      const u64 early = from[at], late = from[half + at];
      to[front[early >> shift & mask]++] = early, to[back[late >> shift & mask]++] = late;
    }
    if (length % 2) to[back[from[length - 1] >> shift & mask]] = from[length - 1];
  }

  const Key* const keys;
  const i64 key_count;
  const Threads threads;
  i32* const order;
  u64* const carried;
  const i64 largest_task;
  std::vector<Range> tasks;
};
