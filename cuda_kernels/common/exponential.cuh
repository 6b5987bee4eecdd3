// The exponential function, with the same bits on both devices.
#pragma once
#include "common/prelude.cuh"

// Returns e^x to within an ULP, from plain sums and products. The libraries' exp differs between the two devices.
DEVICE f64 exponential(f64 x) {
  if (!(x > -708)) return 0;
  x = minimum(x, 700.0);
  const f64 doublings = floor(x * 1.4426950408889634 + 0.5);
  const f64 rest = (x - doublings * 0.693145751953125) - doublings * 1.4286068203094173e-06;  // ln 2 in two parts
  f64 series = 0;
  f64 factorial = 6227020800.0;  // 13!
#pragma unroll
  for (int power = 13; power >= 2; factorial /= power--) series = series * rest + 1 / factorial;
  return (1 + (rest + rest * rest * series)) * from_bits((u64)((i64)doublings + 1023) << 52);
}
