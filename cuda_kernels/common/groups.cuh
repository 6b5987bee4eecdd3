// What the lanes of a group do together. The prelude has the three operations that these are made of:
//
//     ballot(vote)          has bit n set if lane n voted yes.
//     shuffle(value, lane)  is the `value` of that lane.
//     sync_lanes()          lets each lane read what the others have written to memory. Nothing else does.
//
// Values are 32 or 64 bits wide. A result must not depend on LANES, so floating-point sums need a fixed order.
#pragma once
#include "common/prelude.cuh"

// Gives every lane the value of one lane, which all must agree on.
template <typename T>
DEVICE T broadcast(T value, int source_lane = 0) {
  return shuffle(value, source_lane);
}

// Counts the votes of a ballot that came from the lanes before this one.
DEVICE int votes_before(u32 votes) { return count_bits(votes & ((1u << lane()) - 1)); }

// Gives every lane the values of all, combined in a tree: neighbours first, then neighbouring pairs, and so on.
// `combine` must not depend on the order of its two arguments.
template <typename T, typename Combine>
DEVICE T group_reduce(T value, Combine combine) {
  for (int distance = 1; distance < LANES; distance *= 2) value = combine(value, shuffle(value, lane() ^ distance));
  return value;
}

template <typename T>
DEVICE T group_sum(T value) {
  return group_reduce(value, [](T a, T b) { return a + b; });
}

DEVICE u32 group_or(u32 bits) {
  return group_reduce(bits, [](u32 a, u32 b) { return a | b; });
}

// Gives each lane the sum of its own value and those of the lanes before it.
template <typename T>
DEVICE T group_scan(T value) {
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T earlier = shuffle(value, maximum(lane() - distance, 0));
    if (lane() >= distance) value += earlier;
  }
  return value;
}
