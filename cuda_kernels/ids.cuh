// Turns image and category ids into indices.
#pragma once
#include "columns.cuh"

// What a lookup gives in place of an index. They lie outside int32, since with KEEP_ID any int32 is an answer.
enum NoIndex { REFUSE = 1ll << 32, DROP, KEEP_ID };

struct IdMap {
  const i64* ids;      // [count] ascending
  const i64* indices;  // [count]
  i64 count;
  i64 otherwise;       // a NoIndex, or the index shared by all other ids
};

DEVICE i64 look_up(const IdMap& map, i64 id) {
  if (map.count) {
    i64 at = (i64)((u64)id - (u64)map.ids[0]);  // right when the ids are consecutive
    if (at < 0 || at >= map.count || map.ids[at] != id)
      at = first_not(0, map.count - 1, [&](i64 index) { return map.ids[index] < id; });
    if (map.ids[at] == id) return map.indices[at];
  }
  return map.otherwise != KEEP_ID ? map.otherwise : id == (i32)id ? id : (i64)REFUSE;
}
