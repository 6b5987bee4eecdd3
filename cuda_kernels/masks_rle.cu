// COCO's run-length encoding to runs, and back.
//
// Counts alternate between background and foreground, background first. In a string each count from the fourth on is
// stored less the count two before it, five bits to a character, lowest first: "0" plus the bits, plus 32 if more
// follow. The last character's top bit is the sign.
#include "masks.cuh"
#include "status.cuh"

// Strings are cut into chunks. A count belongs to the chunk that holds its first character.
struct RleText {
  const u8* characters;
  const i64* first;  // [M + 1] each string's first character; its runs begin at half that
  i64 chunk;         // at least 32 characters, so that only a first chunk has counts that are stored whole
};

// How far a string has been read. The arithmetic wraps, so bad input overflows nothing.
struct RleState {
  u64 counts;
  u64 position;
  u64 last;
  u64 before_last;
};

// Moves `state` over a chunk, and tells `take` the index, start and length of each count. False if it is misspelt.
template <typename Take> DEVICE bool read_rle_chunk(const RleText& text, i64 member, i64 chunk, RleState& state, Take take) {
  const u8* const characters = text.characters;
  const i64 string_end = text.first[member + 1];
  i64 at = text.first[member] + chunk * text.chunk;
  const i64 end = smaller(at + text.chunk, string_end);
  while (chunk && at < end && (u8)(characters[at - 1] - '0') >= 32) ++at;
  bool misspelt = false;
  while (at < end) {
    u64 digit = (u8)(characters[at++] - '0'), count = (digit ^ 16) - 16;
    if (digit >= 32) {
      count = 0;
      int shift = 0;
      for (; digit >= 32 && at < string_end; shift = smaller(shift + 5, 35)) {
        misspelt |= digit >= 64;
        count |= (digit & 31) << shift;
        digit = (u8)(characters[at++] - '0');
      }
      misspelt |= digit >= 32 || shift > 30;
      count |= ((digit ^ 16) - 16) << shift;
    }
    if (state.counts > 2) count += state.before_last;
    take(state.counts, state.position, count);
    state = {state.counts + 1, state.position + count, count, state.last};
  }
  return !misspelt;
}

// Reads each chunk that has a successor as if all counts before it were zero. One item per chunk.
KERNEL(sum_rle_chunks, MaskGroup chunks, RleText text, RleState* __restrict__ states) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(chunks.first_item, chunks.count, item, member);
    if (item + 1 == chunks.first_item[member + 1]) continue;
    const i64 chunk = item - chunks.first_item[member];
    RleState state = {chunk ? 3u : 0u, 0, 0, 0};
    read_rle_chunk(text, member, chunk, state, [](u64, u64, u64) {});
    states[item] = state;
  }
}

// Turns those sums into the true state after each chunk. One item per string.
KERNEL(chain_rle_chunks, MaskGroup chunks, RleState* __restrict__ states) {
  FOR_EACH(member) {
    for (i64 item = chunks.first_item[member] + 1; item + 1 < chunks.first_item[member + 1]; ++item) {
      const RleState from = states[item - 1], own = states[item];
      const u64 counts = own.counts - 3;
      states[item] = {from.counts + counts,
                      from.position + own.position + from.before_last * ((counts + 1) / 2) + from.last * (counts / 2),
                      own.last + (counts % 2 ? from.before_last : from.last),
                      own.before_last + (counts % 2 ? from.last : from.before_last)};
    }
  }
}

// One item per chunk. After a fault the runs mean nothing, and must not be used.
KERNEL(read_rle_strings, MaskGroup chunks, RleText text, const RleState* __restrict__ states, Run* __restrict__ runs,
       u64* __restrict__ status) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(chunks.first_item, chunks.count, item, member);
    Mask& mask = chunks.masks[chunks.rows[member]];
    const i64 chunk = item - chunks.first_item[member], first_run = text.first[member] / 2;
    const u64 height = mask.height, total = height * mask.width;
    RleState state = {0, 0, 0, 0};
    if (chunk) state = states[item - 1];
    MaskTally tally;
    bool fits = true;
    const bool spelt = read_rle_chunk(text, member, chunk, state, [&](u64 index, u64 start, u64 count) {
      fits &= count <= total;
      if (index % 2 && fits) {
        runs[first_run + index / 2] = {(u32)start, (u32)(start + count)};
        tally.add(start, start + count, height);
      }
    });
    tally.hand_in(mask);
    if (item + 1 == chunks.first_item[member + 1]) {
      fits &= state.position == total;
      mask.first = chunks.base + first_run, mask.end = mask.first + state.counts / 2;
    }
    if (!spelt || !fits) report_fault(status, chunks.rows[member], spelt ? BAD_RLE_SUM : BAD_RLE_TEXT);
  }
}

// Takes in runs that the host has made from lists of counts. `shares` items per mask.
KERNEL(adopt_runs, MaskGroup group, const Run* __restrict__ runs, i64 shares) {
  FOR_EACH(item) {
    const i64 member = item / shares, first = group.first_item[member], end = group.first_item[member + 1];
    Mask& mask = group.masks[group.rows[member]];
    if (item % shares == 0) mask.first = group.base + first, mask.end = group.base + end;
    const Share share = share_of(first, end, item % shares, shares);
    MaskTally tally;
    for (i64 run = share.first; run < share.end; ++run) tally.add(runs[run].start, runs[run].end, mask.height);
    tally.hand_in(mask);
  }
}

// The up to seven characters of a stored count, the first in the lowest byte.
DEVICE u64 spell_count(i64 count) {
  u64 spelling = 0;
  for (int shift = 0;; shift += 8) {
    const u64 digit = count & 31;
    count >>= 5;
    const bool more = count != (digit & 16 ? -1 : 0);
    spelling |= ('0' + digit + (more ? 32 : 0)) << shift;
    if (!more) return spelling;
  }
}

// Spells one mask's counts as they are, zeros included.
KERNEL(spell_counts, const i64* __restrict__ counts, u64* __restrict__ spellings) {
  FOR_EACH(at) spellings[at] = spell_count(counts[at] - (at > 2 ? counts[at - 2] : 0));
}

// Whether a count ends at this edge of a run. Equal edges cancel in pairs; the image's end is spelt separately.
DEVICE bool ends_count(const u32* edges, i64 first, i64 end, i64 at, u32 total) {
  if (edges[at] == total || (at + 1 < end && edges[at + 1] == edges[at])) return false;
  i64 equal = at;
  while (equal > first && edges[equal - 1] == edges[at]) --equal;
  return (at - equal) % 2 == 0;
}

// A mask's string is the nonzero bytes of its edges' spellings, and then of its tail. `shares` items per mask.
KERNEL(spell_masks, const Mask* __restrict__ masks, const Run* __restrict__ runs, i64 shares,
       u64* __restrict__ spellings,  // [2R]
       u64* __restrict__ tails) {    // [N]
  const u32* edges = (const u32*)runs;
  FOR_EACH(item) {
    const Mask& mask = masks[item / shares];
    const i64 first = 2 * mask.first, end = 2 * mask.end, total = mask.height * mask.width;
    const Share share = share_of(first, end, item % shares, shares);
    i64 earlier[3] = {0, 0, 0}, known = 0;  // where the last three counts ended, latest first
    for (i64 at = share.first - 1; at >= first && known < 3; --at)
      if (ends_count(edges, first, end, at, total)) earlier[known++] = edges[at];
    const auto spell = [&](i64 edge) {
      const u64 spelling = spell_count(edge - earlier[0] - (known++ > 2 ? earlier[1] - earlier[2] : 0));
      earlier[2] = earlier[1], earlier[1] = earlier[0], earlier[0] = edge;
      return spelling;
    };
    for (i64 at = share.first; at < share.end; ++at)
      spellings[at] = ends_count(edges, first, end, at, total) ? spell(edges[at]) : 0;
    if (item % shares == shares - 1) tails[item / shares] = spell(total);
  }
}

// The pixels that at least `depth` of `count` masks have. One item.
KERNEL(merge_masks, const Mask* __restrict__ masks, i64 count, const Run* __restrict__ runs, i64 depth,
       Mask* __restrict__ merged, Run* __restrict__ merged_runs) {  // [1], [R]
  FOR_EACH(only) {
    i64 filled = 0;
    for (i64 row = 0; row < count; ++row)
      for (u64 run = masks[row].first; run < masks[row].end; ++run) merged_runs[filled++] = runs[run];
    keep_covered(merged_runs, filled, depth);
    MaskTally tally;
    for (i64 run = 0; run < filled; ++run) tally.add(merged_runs[run].start, merged_runs[run].end, merged->height);
    tally.hand_in(*merged);
    merged->end = filled;
  }
}
