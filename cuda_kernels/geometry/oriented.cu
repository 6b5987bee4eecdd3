// Oriented boxes: their intake as quadrilaterals, and the IoU of two quadrilaterals.
#include "common/columns.cuh"
#include "common/grid.cuh"
#include "common/status.cuh"
#include "instances/pair_list.cuh"
#include "instances/spatial_index.cuh"

struct Corner {
  f64 x, y;
};

struct Quad {
  Corner corners[4];
};

// Clipping multiplies three lengths, and an angle's error grows with its turns. Larger values count as not finite.
const f64 LARGEST_COORDINATE = 1e100;
const f64 LARGEST_ANGLE = 1e6;

DEVICE bool is_finite(const Quad& quad) {
  bool finite = true;
  for (const Corner& corner : quad.corners)
    finite &= (fabs(corner.x) < LARGEST_COORDINATE) & (fabs(corner.y) < LARGEST_COORDINATE);
  return finite;
}

// Writes a row's corners. If one is not finite, it reports the fault and writes NaN.
DEVICE void store_quad(Quad quad, Fault fault, i64 row, f64* corners, Status* status) {
  if (!is_finite(quad)) {
    report_fault(status, row, fault);
    quad.corners[0].x = not_a_number();
  }
  ((Quad*)corners)[row] = quad;
}

DEVICE Quad load_quad(const char* address, i64 corner_stride, i64 y_offset, i64 type) {
  Quad quad;
  for (int corner = 0; corner < 4; ++corner) {
    const char* x = address + corner * corner_stride;
    quad.corners[corner] = {load_number(x, type), load_number(x + y_offset, type)};
  }
  return quad;
}

// In this kernel and the next, a row that is left out gets zeros.
KERNEL(intake_corners, Column given,   // Its parts are corners.
       i64 y_offset,                   // in bytes, from a corner's x
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ corners,      // [N, 8]
       Status* status) {
  FOR_EACH(row) {
    const Quad quad =
        image[row] < 0 ? Quad{} : load_quad(address_of(given, row), given.part_stride, y_offset, given.type);
    store_quad(quad, BAD_CORNERS, row, corners, status);
  }
}

// Returns an angle's cosine as x and its sine as y, to within two ULP of 1. It uses plain sums and products, since the
// libraries' functions differ between the two devices. Right angles in degrees are exact.
DEVICE Corner unit_vector(f64 angle, bool in_degrees) {
  if (!(fabs(angle) <= LARGEST_ANGLE)) return {not_a_number(), not_a_number()};
  const f64 quarters = floor(angle * (in_degrees ? 1.0 / 90 : 0.6366197723675814) + 0.5);
  // The constants are pi / 180, and pi / 2 in two parts.
  const f64 rest = in_degrees ? (angle - quarters * 90) * 0.017453292519943295
                              : (angle - quarters * 1.5707963267341256) - quarters * 6.077100506506192e-11;
  f64 cosine = 1;
  f64 sine = 1;
#pragma unroll
  for (int power = 16; power >= 2; power -= 2) {
    cosine = 1 - cosine * (rest * rest * (1.0 / (power * (power - 1))));
    sine = 1 - sine * (rest * rest * (1.0 / (power * (power + 1))));
  }
  sine *= rest;
  const Corner turned = (i64)quarters & 1 ? Corner{-sine, cosine} : Corner{cosine, sine};
  return (i64)quarters & 2 ? Corner{-turned.x, -turned.y} : turned;
}

// At an angle of 0 the corners come as top left, top right, bottom right and bottom left.
KERNEL(intake_rotated_boxes, Column given,  // Its parts are the centre's x and y, the width, the height and the angle.
       i64 in_degrees,
       i64 is_clockwise,               // If so, a positive angle turns the x axis towards the y axis.
       i64 refuse_negative,            // Otherwise a negative size leaves only the centre, which matches nothing.
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ corners,      // [N, 8]
       Status* status) {
  FOR_EACH(row) {
    const auto part = [&](int which) {
      return image[row] < 0 ? 0 : load_number(address_of(given, row) + which * given.part_stride, given.type);
    };
    const Corner centre = {part(0), part(1)};
    const f64 width = part(2);
    const f64 height = part(3);
    const bool is_negative = width < 0 || height < 0;
    if (is_negative && refuse_negative) report_fault(status, row, NEGATIVE_ROTATED_BOX);
    const f64 half = is_negative ? 0 : 0.5;
    const Corner unit = unit_vector(is_clockwise ? part(4) : -part(4), in_degrees);
    Quad quad;
    for (int corner = 0; corner < 4; ++corner) {
      const f64 along = (corner == 1 || corner == 2 ? half : -half) * width;
      const f64 across = (corner >= 2 ? half : -half) * height;
      quad.corners[corner] = {centre.x + (along * unit.x - across * unit.y),
                              centre.y + (along * unit.y + across * unit.x)};
    }
    store_quad(quad, BAD_ROTATED_BOX, row, corners, status);
  }
}

// Returns twice a triangle's area, which is positive if its corners run clockwise in an image. Differences come first,
// so a small shape loses nothing by lying far from the origin.
DEVICE f64 signed_span(Corner a, Corner b, Corner c) { return (b.x - a.x) * (c.y - a.y) - (c.x - a.x) * (b.y - a.y); }

DEVICE f64 signed_area(const Quad& quad) {
  const Corner* corners = quad.corners;
  return (signed_span(corners[0], corners[1], corners[2]) + signed_span(corners[0], corners[2], corners[3])) / 2;
}

// Whether the diagonal from a to c has b and d on one side.
DEVICE bool is_outside(Corner a, Corner b, Corner c, Corner d) {
  const f64 one = signed_span(a, b, c);
  const f64 other = signed_span(a, c, d);
  return minimum(one, other) < 0 && maximum(one, other) > 0;
}

// Returns the corners clockwise, and with the diagonal from the first one inside the shape.
//
// Where two sides cross, they are the diagonals of a convex shape. That is the only simple quadrilateral with these
// corners, so it is taken. Of the other two orders, it is the one with the larger area.
DEVICE Quad untangled(Quad quad) {
  const auto [a, b, c, d] = quad.corners;
  if (is_outside(a, b, c, d)) {
    const Quad one = {{a, c, b, d}};
    const Quad other = {{a, b, d, c}};
    const Quad convex = fabs(signed_area(one)) > fabs(signed_area(other)) ? one : other;
    quad = is_outside(b, c, d, a) ? convex : Quad{{b, c, d, a}};
  }
  const Corner* corners = quad.corners;
  return signed_area(quad) < 0 ? Quad{{corners[0], corners[3], corners[2], corners[1]}} : quad;
}

struct Quads {
  f64* corners;       // [N, 8] untangled
  f64* box;           // [N, 4] xywh, around the corners
  f64* polygon_area;  // [N]
};

// Untangles the corners where they lie, and fills the other columns. A corner that is not finite gives NaN.
KERNEL(describe_quads, Quads quads, i64 area_of_box,
       f64* __restrict__ area) {  // [N] the polygon's or the box's, for the area ranges
  FOR_EACH(row) {
    const Quad quad = untangled(((const Quad*)quads.corners)[row]);
    Corner low = quad.corners[0];
    Corner high = low;
    for (const Corner& corner : quad.corners) {
      low = {minimum(low.x, corner.x), minimum(low.y, corner.y)};
      high = {maximum(high.x, corner.x), maximum(high.y, corner.y)};
    }
    const f64 nan = not_a_number();
    const f64 polygon_area = is_finite(quad) ? fabs(signed_area(quad)) : nan;
    const Box box =
        is_finite(polygon_area) ? Box{low.x, low.y, high.x - low.x, high.y - low.y} : Box{nan, nan, nan, nan};
    ((Quad*)quads.corners)[row] = quad;
    ((Box*)quads.box)[row] = box;
    quads.polygon_area[row] = polygon_area;
    area[row] = area_of_box ? box.width * box.height : polygon_area;
  }
}

struct QuadPairs {
  Quads detections;
  Quads ground_truth;
  const u8* gt_flags;  // [G]
};

// Returns a pair's IoU if they share so much area, or else all of the smaller one.
DEVICE f64 iou_if_sharing(const QuadPairs& quads, i64 detection, i64 gt, f64 shared) {
  const f64 own = quads.detections.polygon_area[detection];
  const f64 other = quads.ground_truth.polygon_area[gt];
  shared = minimum(shared, minimum(own, other));
  if (!(shared > 0)) return 0;
  return shared / (quads.gt_flags[gt] & IOU_OVER_DETECTION ? own : (own + other) - shared);
}

// Pairs each row with the GTs whose IoU might reach `threshold`, going by their areas and the boxes around them.
//
// That IoU takes `threshold` of the detection's area, crowd or not. The GT's box must be at least so large, and must
// reach far enough into the detection's box from each side to hold it.
KERNEL(list_pairs_by_quad, PairList list, SpatialIndex index, QuadPairs quads, f64 threshold) {
  const f64 lenient = threshold * (1 - IOU_MARGIN);
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      const i32 detection = list.order[row];
      const Box box = box_at(quads.detections.box, detection);
      const f64 needed = lenient * quads.detections.polygon_area[detection];
      if (!(quads.detections.polygon_area[detection] > 0)) return;
      const auto visit = [&](i32 position) {
        const i32 gt = gt_at(index, position);
        const f64 most = intersection(box, box_at(quads.ground_truth.box, gt));
        if (most >= needed && iou_if_sharing(quads, detection, gt, most) >= lenient) add(gt);
      };
      if (span.end - span.first <= 2) {  // Two boxes cost no more than a look at a node.
        for (i32 position = span.first; position < span.end; ++position) visit(position);
        return;
      }
      const Corner inset = {needed / box.height, needed / box.width};
      const auto wanted = [&](const IndexNode& node) {
        return children_meeting(node, X_AXIS, {box.x + inset.x, box.x + (box.width - inset.x)}) &
               children_meeting(node, Y_AXIS, {box.y + inset.y, box.y + (box.height - inset.y)}) &
               children_meeting(node, AREA_AXIS, {on_area_axis(needed), on_area_axis(1e300)});
      };
      search(index, span, wanted, visit);
    });
  }
}

// A cut adds at most half as many corners again, however rounding falls: 4, 6, 9, 13 and 19.
struct Outline {
  Corner corners[19];
  int count;
};

// Keeps the part of an outline that lies to the right of a line in an image, or on it (Sutherland and Hodgman).
//
// No tolerance is needed, since a corner that rounding puts on the wrong side is replaced by points next to it. Parts
// of a concave outline may stay joined along the line, which adds no area.
DEVICE void cut_outline(const Outline& whole, Corner from, Corner to, Outline& part) {
  part.count = 0;
  if (!whole.count) return;
  Corner last = whole.corners[whole.count - 1];
  f64 last_side = signed_span(from, to, last);
  for (int position = 0; position < whole.count; ++position) {
    const Corner next = whole.corners[position];
    const f64 side = signed_span(from, to, next);
    if (minimum(last_side, side) < 0 && maximum(last_side, side) > 0) {
      // Dividing last keeps a crossing exact where the coordinates are short, so an IoU of one half is just that.
      const f64 gap = last_side - side;
      part.corners[part.count++] = {last.x + (next.x - last.x) * last_side / gap,
                                    last.y + (next.y - last.y) * last_side / gap};
    }
    if (side >= 0) part.corners[part.count++] = next;
    last = next;
    last_side = side;
  }
}

// Returns the area of a quadrilateral within a convex one, in which a corner may be repeated.
DEVICE f64 area_within(const Quad& quad, const Quad& convex) {
  Outline one;
  Outline other;
  one.count = 4;
  for (int corner = 0; corner < 4; ++corner) one.corners[corner] = quad.corners[corner];
  cut_outline(one, convex.corners[0], convex.corners[1], other);
  cut_outline(other, convex.corners[1], convex.corners[2], one);
  cut_outline(one, convex.corners[2], convex.corners[3], other);
  cut_outline(other, convex.corners[3], convex.corners[0], one);
  f64 twice = 0;
  for (int last = 2; last < one.count; ++last)
    twice += signed_span(one.corners[0], one.corners[last - 1], one.corners[last]);
  return twice / 2;
}

// Both are untangled. They are moved to the first one's first corner, so that crossings keep all their digits.
DEVICE f64 shared_area(Quad one, Quad other) {
  const Corner origin = one.corners[0];
  for (Corner& corner : one.corners) corner = {corner.x - origin.x, corner.y - origin.y};
  for (Corner& corner : other.corners) corner = {corner.x - origin.x, corner.y - origin.y};
  const auto [a, b, c, d] = other.corners;
  if (signed_span(d, a, b) >= 0 && signed_span(b, c, d) >= 0) return area_within(one, other);
  return area_within(one, {{a, b, c, c}}) + area_within(one, {{a, c, d, d}});
}

KERNEL(measure_quads, PairList list, QuadPairs quads, f64* __restrict__ iou) {  // [P]
  FOR_EACH(pair) {
    const i64 detection = list.detection[pair];
    const i64 gt = list.gt[pair];
    f64 shared = intersection(box_at(quads.detections.box, detection), box_at(quads.ground_truth.box, gt));
    if (shared > 0)
      shared = shared_area(((const Quad*)quads.detections.corners)[detection],
                           ((const Quad*)quads.ground_truth.corners)[gt]);
    iou[pair] = iou_if_sharing(quads, detection, gt, shared);
  }
}
