// What the lanes of a group do together. The prelude has the three operations that these are made of:
//
//     ballot(vote)          has bit n set if lane n voted yes.
//     shuffle(value, lane)  is the `value` of that lane.
//     sync_lanes()          lets each lane read what the others have written to memory. Nothing else does.
//
// Values are 32 or 64 bits wide. A result must not depend on LANES, so floating-point sums need a fixed order.
#pragma once
#include "common/prelude.cuh"

// Code that takes SHARERS can be run by a whole group, with LANES, or by each thread on an item of its own, with 1.
// A group finishes an item sooner, but spends about ten times the instructions on it. So it suits only a few items.
template <int SHARERS>
DEVICE int sharer() {
  return SHARERS == 1 ? 0 : lane();
}

template <int SHARERS, typename T>
DEVICE T from_sharer(T value, int source) {
  return SHARERS == 1 ? value : shuffle(value, source);
}

// Gives every lane the value of one lane, which all must agree on.
template <typename T>
DEVICE T broadcast(T value, int source_lane = 0) {
  return shuffle(value, source_lane);
}

// Counts the votes of a ballot that came from the lanes before this one.
DEVICE int votes_before(u32 votes) { return count_bits(votes & ((1u << lane()) - 1)); }

// Where each lane holds VECTOR neighbouring values, a group holds this many, and so many lanes hold eight.
const int GROUP_VALUES = LANES * VECTOR;
const int LANES_OF_EIGHT = 8 / VECTOR;

// Gives each WIDTH neighbouring lanes their values, combined in a tree: neighbours first, then neighbouring pairs, and
// so on. `combine` must not depend on the order of its two arguments.
template <int WIDTH = LANES, typename T, typename Combine>
DEVICE T group_reduce(T value, Combine combine) {
  for (int distance = 1; distance < WIDTH; distance *= 2) value = combine(value, shuffle(value, lane() ^ distance));
  return value;
}

template <int WIDTH = LANES, typename T>
DEVICE T group_sum(T value) {
  return group_reduce<WIDTH>(value, [](T a, T b) { return a + b; });
}

template <int WIDTH = LANES, typename T>
DEVICE T group_or(T bits) {
  return group_reduce<WIDTH>(bits, [](T a, T b) { return a | b; });
}

// Gives each lane its own value combined with those of the lanes before it.
template <int SHARERS = LANES, typename T, typename Combine>
DEVICE T group_scan(T value, Combine combine) {
  for (int distance = 1; distance < SHARERS; distance *= 2) {
    const T earlier = shuffle(value, maximum(lane() - distance, 0));
    if (lane() >= distance) value = combine(value, earlier);
  }
  return value;
}

template <typename T>
DEVICE T group_scan(T value) {
  return group_scan(value, [](T a, T b) { return a + b; });
}
