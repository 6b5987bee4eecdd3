// Polygons to runs, with the reference's pixels.
//
// The reference walks each edge on a grid five times finer, and flips the mask wherever it steps between x = 5c + 2 and
// 5c + 3, for column c. Those crossings are found here without the walk, so the work is bounded by the image.
#include "geometry/masks/runs.cuh"

// A vertex lies on the fine grid.
struct Vertex {
  i32 x;
  i32 y;
};

struct Polygons {
  const Vertex* vertices;
  const i64* first_vertex;  // [parts + 1]
  const i64* first_part;    // [M + 1]
  const i64* left;          // [M] the column at which the mask's first strip begins
};

// Returns the first column whose crossing lies at or beyond a fine x, or the row at which a fine y flips the mask.
DEVICE i32 to_coarse(i32 fine) { return (u32)maximum(fine + 2, 0) / 5; }

// Calls `visit(a, b, first, end)` for each edge of a part, a to the left of b, that crosses columns of [left, right).
template <typename Visit>
DEVICE void visit_edges(const Polygons& polygons, i64 part, i32 left, i32 right, Visit visit) {
  const i64 first = polygons.first_vertex[part];
  const i64 end = polygons.first_vertex[part + 1];
  if (first == end) return;
  Vertex from = polygons.vertices[end - 1];
  i32 from_column = minimum(maximum(to_coarse(from.x), left), right);
  for (i64 vertex = first; vertex < end; ++vertex) {
    const Vertex to = polygons.vertices[vertex];
    const i32 to_column = minimum(maximum(to_coarse(to.x), left), right);
    if (from_column < to_column)
      visit(from, to, from_column, to_column);
    else if (from_column > to_column)
      visit(to, from, to_column, from_column);
    from = to;
    from_column = to_column;
  }
}

// Calls `cross(column, fine y)` for the columns [first, end): the smaller y of the step that crosses there.
template <typename Cross>
DEVICE void visit_crossings(Vertex a, Vertex b, i32 first, i32 end, Cross cross) {
  const i32 across = b.x - a.x;
  const i32 down = maximum(b.y - a.y, a.y - b.y);
  if (across >= down) {
    const f64 slope = (f64)(b.y - a.y) / across;
    for (i32 column = first; column < end; ++column)
      cross(column, (i32)(a.y + slope * (5 * column + 2 - a.x + (slope < 0)) + 0.5));
    return;
  }
  const Vertex top = a.y < b.y ? a : b;
  const f64 slope = (f64)(a.y < b.y ? across : -across) / down;
  const f64 steps_per_x = 1 / slope;
  for (i32 column = first; column < end; ++column) {
    const i32 x = 5 * column + 2;
    const auto crossed = [&](i32 step) { return ((i32)(top.x + slope * step + 0.5) > x) == (slope > 0); };
    i32 step = (i32)((x + 0.5 - top.x) * steps_per_x);  // Rounding may put this guess off by one.
    while (step > 0 && crossed(step)) --step;
    while (step + 1 < down && !crossed(step + 1)) ++step;
    cross(column, top.y + step);
  }
}

// Each strip is an item. A closed outline crosses each column an even number of times.
KERNEL(count_polygon_runs, MaskGroup strips, Polygons polygons, u32* __restrict__ run_counts) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(strips.first_item, strips.count, item, member);
    const i32 left = polygons.left[member] + (item - strips.first_item[member]) * STRIP_COLUMNS;
    const i32 right = minimum<i32>(left + STRIP_COLUMNS, strips.masks[strips.rows[member]].width);
    u32 crossings = 0;
    for (i64 part = polygons.first_part[member]; part < polygons.first_part[member + 1]; ++part)
      visit_edges(polygons, part, left, right, [&](Vertex, Vertex, i32 first, i32 end) { crossings += end - first; });
    run_counts[item] = crossings / 2;
  }
}

// Writes one part's crossings of a strip in ascending order, which makes them runs. Returns how many runs.
DEVICE u32 fill_polygon_part(const Polygons& polygons, i64 part, i32 left, i32 right, u32 height, u32* edges) {
  u32 positions[STRIP_COLUMNS + 1] = {};
  u32 crossings = 0;
  u32 in_column = 0;
  visit_edges(polygons, part, left, right, [&](Vertex, Vertex, i32 first, i32 end) {
    ++positions[first - left];
    --positions[end - left];
  });
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    in_column += positions[column];
    positions[column] = crossings;
    crossings += in_column;
  }
  if (!crossings) return 0;
  visit_edges(polygons, part, left, right, [&](Vertex a, Vertex b, i32 first, i32 end) {
    visit_crossings(a, b, first, end, [&](i32 column, i32 y) {
      edges[positions[column - left]++] = column * height + minimum<u32>(to_coarse(y), height);
    });
  });
  u32 first = 0;
#pragma unroll 1
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    sort_pixels(edges + first, positions[column] - first, 1);
    first = positions[column];
  }
  return crossings / 2;
}

// Each strip is an item.
KERNEL(fill_polygons, MaskGroup strips, Polygons polygons,
       const i64* __restrict__ first_run,  // [strips + 1]
       Run* __restrict__ runs) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(strips.first_item, strips.count, item, member);
    Mask& mask = strips.masks[strips.rows[member]];
    if (item == strips.first_item[member]) {
      mask.first = strips.base + first_run[item];
      mask.end = strips.base + first_run[strips.first_item[member + 1]];
    }
    const i32 left = polygons.left[member] + (item - strips.first_item[member]) * STRIP_COLUMNS;
    const i32 right = minimum<i32>(left + STRIP_COLUMNS, mask.width);
    Run* own = runs + first_run[item];
    i64 filled = 0;
    i64 parts = 0;
    for (i64 part = polygons.first_part[member]; part < polygons.first_part[member + 1]; ++part) {
      const u32 added = fill_polygon_part(polygons, part, left, right, mask.height, (u32*)(own + filled));
      filled += added;
      parts += added > 0;
    }
    if (parts > 1) keep_covered(own, filled, 1);
    MaskTally tally;
    for (i64 run = 0; run < filled; ++run) tally.add(own[run].start, own[run].end, mask.height);
    tally.add_to(mask, mask.height);
  }
}
