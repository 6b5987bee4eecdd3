// The spatial index finds the few GTs that a detection might match, without reading the others.
//
// The index lists the GTs in an order of its own. Each cell keeps its range of positions, but the GTs of a crowded cell
// are reordered so that neighbours in the image are neighbours in the list. Over the positions stands a tree. A node of
// level 0 has 64 consecutive positions as its children, whatever their cells, and a node of each higher level has 64
// consecutive nodes of the level below.
//
// Every child covers an interval on each of three axes: x, y and area. A search asks which children begin early enough
// and end late enough. A node cuts each axis into bins and holds the answers for each bin as bits, so one look at it
// tests all 64 children.
#pragma once
#include "common/boxes.cuh"
#include "common/cells.cuh"

// A span of at most FEW_GTS is searched in its nodes of level 0 alone, so a cell that small is not reordered.
enum IndexSize { NODE_CHILDREN = 64, NODE_AXES = 3, AXIS_BINS = 32, AXIS_WORDS = 69, FEW_GTS = 256 };
enum IndexAxis { X_AXIS, Y_AXIS, AREA_AXIS };
const int CHILD_BITS = 6;
const int MOST_LEVELS = 6;  // for 2^31 positions

struct Interval {
  f64 low, high;
};

struct Bin {
  u64 begun;       // the children that begin in this bin or an earlier one
  u64 unfinished;  // the children that end in this bin or a later one
};

struct NodeAxis {
  Interval covered;  // by all the children together
  Interval binned;   // the first and the last bin also hold whatever lies outside this
  f64 scale;         // bins per unit
  Bin bins[AXIS_BINS];
};
static_assert(sizeof(NodeAxis) == 8 * AXIS_WORDS && NODE_CHILDREN == 1 << CHILD_BITS);

struct IndexNode {
  NodeAxis axes[NODE_AXES];
};

struct SpatialIndex {
  i64 count;                  // G
  OPTIONAL const i32* order;  // [G] the GT at each position, or null if each GT is at the position of its own number
  const void* nodes;          // IndexNode: all of level 0, then all of level 1, and so on up to a level of one node
};

DEVICE i32 gt_at(const SpatialIndex& index, i32 position) { return index.order ? index.order[position] : position; }

DEVICE const IndexNode* nodes_of_level(const SpatialIndex& index, int level) {
  const IndexNode* nodes = (const IndexNode*)index.nodes;
#pragma unroll 1
  for (int below = 0; below < level; ++below) nodes += ((index.count - 1) >> CHILD_BITS * (below + 1)) + 1;
  return nodes;
}

// The bin never falls as the coordinate rises, so a search loses no GT to rounding.
DEVICE int bin_of(const NodeAxis& axis, f64 coordinate) {
  return (int)((minimum(maximum(coordinate, axis.binned.low), axis.binned.high) - axis.binned.low) * axis.scale);
}

// The children that begin no later than `needed` ends and end no earlier than it begins, and a few others.
DEVICE u64 children_meeting(const IndexNode& node, IndexAxis which, Interval needed) {
  const NodeAxis& axis = node.axes[which];
  return axis.bins[bin_of(axis, needed.high)].begun & axis.bins[bin_of(axis, needed.low)].unfinished;
}

// The children of a node that hold some of a span, of which it must have at least one.
DEVICE u64 children_in_span(Span span, int level, i64 node) {
  const i64 first = ((i64)span.first >> CHILD_BITS * level) - (node << CHILD_BITS);
  const i64 last = ((i64)(span.end - 1) >> CHILD_BITS * level) - (node << CHILD_BITS);
  return ~0ull << maximum<i64>(first, 0) & ~0ull >> maximum<i64>(NODE_CHILDREN - 1 - last, 0);
}

// Calls `visit` with the wanted positions of a span, in ascending order. `wanted` gives a node's wanted children as
// bits.
template <typename Wanted, typename Visit>
DEVICE void search(const SpatialIndex& index, Span span, Wanted wanted, Visit visit) {
  if (span.first >= span.end) return;
  const auto look = [&](int level, i64 node) {
    return wanted(nodes_of_level(index, level)[node]) & children_in_span(span, level, node);
  };
  const auto visit_positions = [&](i64 node) {
    for (u64 positions = look(0, node); positions; positions &= positions - 1)
      visit((i32)(node << CHILD_BITS | lowest_bit(positions)));
  };
  if (span.end - span.first <= FEW_GTS) {
#pragma unroll 1
    for (i64 node = span.first >> CHILD_BITS; node << CHILD_BITS < span.end; ++node) visit_positions(node);
    return;
  }

  // Otherwise it goes depth first, from the lowest node that holds the whole span.
  int top = 1;
  while ((i64)(span.first ^ (span.end - 1)) >> CHILD_BITS * (top + 1)) ++top;
  int level = top;
  i64 node = (i64)span.first >> CHILD_BITS * (top + 1);
  u64 children = look(level, node);  // those that are wanted, and not yet searched
  u64 postponed[MOST_LEVELS];        // the same for each node above this one
  while (children || level < top) {
    if (!children) {
      node >>= CHILD_BITS;
      children = postponed[++level];
      continue;
    }
    const i64 child = node << CHILD_BITS | lowest_bit(children);
    children &= children - 1;
    if (level == 1) {
      visit_positions(child);
    } else {
      postponed[level--] = children;
      node = child;
      children = look(level, node);
    }
  }
}

// The bits of a positive number rise with it, about as its logarithm does.
DEVICE f64 on_area_axis(f64 area) { return (f64)(i64)bits_of(area); }

// An empty box overlaps nothing, because one of its sides is not positive or is lost to rounding.
DEVICE bool is_empty(const Box& box) { return (box.x + box.width <= box.x) | (box.y + box.height <= box.y); }

// A box that is not bounded is taken to overlap every other.
DEVICE bool is_bounded(const Box& box) { return is_finite((box.x + box.width) + (box.y + box.height)); }

// Whether rounding moves a detection's IoU with any box by far less than IOU_MARGIN.
DEVICE bool is_ordinary(const Box& box) {
  return (box.width > 1e-9 * fabs(box.x) + 1e-100) & (box.height > 1e-9 * fabs(box.y) + 1e-100) &
         (box.width + box.height < 1e100);
}
const f64 IOU_MARGIN = 1e-3;

// Calls `visit` with the position of every GT of the span whose IoU with the box is at least `threshold`, and a few
// others. A threshold above 0 but within the margin gives every GT that overlaps the box.
//
// An IoU of `threshold` takes that share of the detection's width and of its height, crowd or not. So the GT must reach
// that far in from each side: at 0.5, to the centre. Its area must also be within that factor of the detection's,
// though a crowd's may be larger.
template <typename Visit>
DEVICE void search_by_iou(const SpatialIndex& index, Span span, const Box& box, f64 threshold, Visit visit) {
  const bool is_plain = is_ordinary(box);
  // A few IoUs cost no more than a look at a node.
  if (span.end - span.first <= 5 || threshold <= 0 || (!is_plain && !is_bounded(box))) {
#pragma unroll 1
    for (i32 position = span.first; position < span.end; ++position) visit(position);
    return;
  }
  if (!is_plain && is_empty(box)) return;
  const f64 share = is_plain ? maximum(threshold - IOU_MARGIN, 0.0) : 0;
  const auto wanted = [&](const IndexNode& node) {
    const u64 near = children_meeting(node, X_AXIS, {box.x + share * box.width, box.x + (1 - share) * box.width}) &
                     children_meeting(node, Y_AXIS, {box.y + share * box.height, box.y + (1 - share) * box.height});
    if (share == 0) return near;
    const f64 area = box.width * box.height;
    return near & children_meeting(node, AREA_AXIS, {on_area_axis(area * share), on_area_axis(area / share)});
  };
  search(index, span, wanted, visit);
}
