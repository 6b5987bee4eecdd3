// Where an image lay in a model's input.
#pragma once
#include "common/layout.cuh"

// The image fills `length` of the input's `input_length`, from `start` on, and has `pixels` of its own there.
struct PlacedAxis {
  f64 start;
  f64 length;
  f64 input_length;
  f64 pixels;
};

struct Placement {
  PlacedAxis x;
  PlacedAxis y;
};

// Multiplying first keeps a result exact whenever it can be.
DEVICE f64 length_in_image(const PlacedAxis& axis, f64 length) { return length * axis.pixels / axis.length; }
DEVICE f64 position_in_image(const PlacedAxis& axis, f64 position) {
  return length_in_image(axis, position - axis.start);
}
