// COCO's run-length encoding to runs.
//
// Counts alternate between background and foreground, background first. In a string each count from the fourth on is
// stored less the count two before it, five bits to a character, lowest first: "0" plus the bits, plus 32 if more
// follow. The last character's top bit is the sign.
#include "common/status.cuh"
#include "geometry/masks/runs.cuh"

// Strings are cut into chunks. A count belongs to the chunk that holds its first character.
struct RleText {
  const u8* characters;
  const i64* first;  // [M + 1] each string's first character
  i64 chunk;         // At least 32 characters, so that only a first chunk has counts that are stored whole.
};

// How far a string has been read. The arithmetic wraps, so bad input overflows nothing.
struct RleState {
  u64 counts;
  u64 position;
  u64 last;
  u64 before_last;
};

struct RleFlaws {
  bool malformed;
  bool out_of_range;
};

// Moves `state` over a chunk, and tells `take` the index, start and end of each foreground run.
template <typename Take>
DEVICE RleFlaws read_rle_chunk(const RleText& text, i64 member, i64 chunk, RleState& state, Take take) {
  const u8* const characters = text.characters;
  const i64 string_end = text.first[member + 1];
  i64 index = text.first[member] + chunk * text.chunk;
  const i64 end = minimum(index + text.chunk, string_end);
  while (chunk && index < end && (u8)(characters[index - 1] - '0') >= 32) ++index;
  bool malformed = false;
  u64 largest = 0;
  const auto advance = [&](u64 count) { state = {state.counts + 1, state.position + count, count, state.last}; };
  while (index < end) {
    // Along an outline each column is a background and a foreground count of one character each.
    if (state.counts % 2 == 0 && state.counts > 2) {
      for (; index + 1 < end; index += 2) {
        const u64 first = (u8)(characters[index] - '0');
        const u64 second = (u8)(characters[index + 1] - '0');
        if ((first | second) >= 32) break;
        advance(state.before_last + (first ^ 16) - 16);
        advance(state.before_last + (second ^ 16) - 16);
        largest |= state.before_last | state.last;
        take(state.counts / 2 - 1, state.position - state.last, state.position);
      }
      if (index == end) break;
    }
    u64 digit = (u8)(characters[index++] - '0');
    u64 count = (digit ^ 16) - 16;
    if (digit >= 32) {
      count = 0;
      int shift = 0;
      for (; digit >= 32 && index < string_end; shift = minimum(shift + 5, 35)) {
        malformed |= digit >= 64;
        count |= (digit & 31) << shift;
        digit = (u8)(characters[index++] - '0');
      }
      malformed |= digit >= 32 || shift > 30;
      count |= ((digit ^ 16) - 16) << shift;
    }
    advance(state.counts > 2 ? count + state.before_last : count);
    largest |= state.last;
    if (state.counts % 2 == 0) take(state.counts / 2 - 1, state.position - state.last, state.position);
  }
  return {malformed, largest >> 32 != 0};
}

// Reads each chunk that has a successor as if all counts before it were zero. Each chunk is an item.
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

// Turns those sums into the true state after each chunk. Each string is an item.
KERNEL(chain_rle_chunks, const i64* __restrict__ first_chunk, RleState* __restrict__ states) {
  FOR_EACH(member) {
    for (i64 item = first_chunk[member] + 1; item + 1 < first_chunk[member + 1]; ++item) {
      const RleState from = states[item - 1];
      const RleState own = states[item];
      const u64 counts = own.counts - 3;
      states[item] = {from.counts + counts,
                      from.position + own.position + from.before_last * ((counts + 1) / 2) + from.last * (counts / 2),
                      own.last + (counts % 2 ? from.before_last : from.last),
                      own.before_last + (counts % 2 ? from.last : from.before_last)};
    }
  }
}

// Checks the strings, and finds each mask's area, box and number of runs, as `end` less `first`. Each chunk is an item.
KERNEL(measure_rle_strings, MaskGroup chunks, RleText text, const RleState* __restrict__ states,
       Status* __restrict__ status) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(chunks.first_item, chunks.count, item, member);
    Mask& mask = chunks.masks[chunks.rows[member]];
    const i64 chunk = item - chunks.first_item[member];
    const u32 height = mask.height;
    RleState state = {0, 0, 0, 0};
    if (chunk) state = states[item - 1];
    MaskTally tally;
    RleFlaws flaws =
        read_rle_chunk(text, member, chunk, state, [&](u64, u64 start, u64 end) { tally.add(start, end, height); });
    if (chunks.first_item[member + 1] - chunks.first_item[member] == 1)
      tally.write_to(mask, height);
    else
      tally.add_to(mask, height);
    if (item + 1 == chunks.first_item[member + 1]) {
      flaws.out_of_range |= state.position != mask.height * mask.width;
      mask.end = state.counts / 2;
    }
    if (flaws.malformed || flaws.out_of_range)
      report_fault(status, chunks.rows[member], flaws.malformed ? BAD_RLE_TEXT : BAD_RLE_SUM);
  }
}

// Measures one whole string, with as few arguments as can be, since setting up a launch is most of its time.
KERNEL(measure_one_rle, const u8* __restrict__ characters, i64 length, i64 height, i64 width,
       f64* __restrict__ result) {  // [5] the tight box, and the area or -1 for a malformed string
  FOR_EACH(only) {
    const i64 first[2] = {0, length};
    Mask mask = {(u64)height, (u64)width};
    RleState state = {0, 0, 0, 0};
    MaskTally tally;
    const RleFlaws flaws = read_rle_chunk({characters, first, length}, 0, 0, state,
                                          [&](u64, u64 start, u64 end) { tally.add(start, end, height); });
    tally.write_to(mask, height);
    const bool sound = !flaws.malformed && !flaws.out_of_range && state.position == mask.height * mask.width;
    if (sound) *(Box*)result = tight_box(mask);
    result[4] = sound ? (f64)mask.pixels : -1;
  }
}

// Writes the runs of the measured masks that are given space for them. Each chunk is an item.
KERNEL(read_rle_strings, MaskGroup chunks, RleText text, const RleState* __restrict__ states,
       const i64* __restrict__ first_run,  // [N + 1] by row
       Run* __restrict__ runs) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(chunks.first_item, chunks.count, item, member);
    const i64 row = chunks.rows[member];
    const i64 chunk = item - chunks.first_item[member];
    if (first_run[row] == first_run[row + 1]) continue;
    RleState state = {0, 0, 0, 0};
    if (chunk) state = states[item - 1];
    Run* own = runs + first_run[row];
    read_rle_chunk(text, member, chunk, state, [&](u64 run, u64 start, u64 end) { own[run] = {(u32)start, (u32)end}; });
    if (item + 1 == chunks.first_item[member + 1]) {
      chunks.masks[row].first = chunks.base + first_run[row];
      chunks.masks[row].end = chunks.base + first_run[row] + state.counts / 2;
    }
  }
}

// Takes in runs that the host has made from lists of counts. Each mask is an item.
GROUP_KERNEL(adopt_runs, MaskGroup group, const Run* __restrict__ runs) {
  FOR_EACH_GROUP(member) {
    const i64 first = group.first_item[member];
    const i64 end = group.first_item[member + 1];
    Mask& mask = group.masks[group.rows[member]];
    tally_in_lanes(runs, first, end, mask, mask.height);
    if (lane() != 0) continue;
    mask.first = group.base + first;
    mask.end = group.base + end;
  }
}
