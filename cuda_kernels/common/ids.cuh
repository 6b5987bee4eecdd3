// Turns image and category ids into indices.
#pragma once
#include "common/columns.cuh"

// What a lookup gives in place of an index. They lie outside int32, since with KEEP_ID any int32 is an answer.
enum NoIndex { REFUSE = 1ll << 32, DROP, KEEP_ID };

// The range of the ids is cut into equal buckets, so that a lookup has about one id to look at.
struct IdMap {
  OPTIONAL const i64* ids;  // ascending
  OPTIONAL const i64* indices;
  OPTIONAL const i32* starts;  // [buckets + 1] each bucket's first id
  i64 buckets;
  i64 lowest;
  i64 shift;      // An id's bucket is (id - lowest) >> shift.
  i64 otherwise;  // a NoIndex, or the index that all other ids share
};

DEVICE i64 look_up(const IdMap& map, i64 id) {
  const u64 bucket = ((u64)id - (u64)map.lowest) >> map.shift;
  if (bucket < (u64)map.buckets) {
    const i64 first = map.starts[bucket];
    const i64 at = map.shift == 0 ? first  // The bucket has room for this id alone.
                                  : partition_point(first, map.starts[bucket + 1] - 1,
                                                    [&](i64 index) { return map.ids[index] < id; });
    if (map.ids[at] == id) return map.indices[at];
  }
  return map.otherwise != KEEP_ID ? map.otherwise : id == (i32)id ? id : (i64)REFUSE;
}
