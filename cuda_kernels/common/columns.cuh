// Reads the caller's arrays where they lie, in any number type and with any strides.
#pragma once
#include "common/prelude.cuh"

enum ElementType {
  FLOAT32,
  FLOAT64,
  FLOAT16,
  BFLOAT16,
  INT64,
  INT32,
  INT16,
  INT8,
  UINT64,
  UINT32,
  UINT16,
  UINT8,
  BOOL
};

// A column's rows have one value or several parts. Strides are in bytes. A padded [B, N] array whose rows are not
// evenly spaced has `width` N; otherwise `width` is 0. `data` is null for a field that was not given.
struct Column {
  OPTIONAL const void* data;
  i64 type;
  i64 width;
  i64 image_stride;
  i64 row_stride;
  i64 part_stride;
};

DEVICE const char* address_of(const Column& column, i64 row) {
  const char* data = (const char*)column.data;
  if (column.width == 0) return data + row * column.row_stride;
  return data + row / column.width * column.image_stride + row % column.width * column.row_stride;
}

DEVICE f64 widen_float16(u16 bits) {
  const u64 exponent = bits >> 10 & 31, fraction = bits & 1023;
  const f64 magnitude = exponent == 0 ? (f64)fraction * from_bits((1023ull - 24) << 52)
                                      : from_bits((exponent == 31 ? 2047 : exponent + 1008) << 52 | fraction << 42);
  return bits >> 15 ? -magnitude : magnitude;
}

DEVICE i64 load_integer(const char* address, i64 type) {
  switch (type) {
    case INT64:
    case UINT64:
      return load<i64>(address);
    case INT32:
      return load<i32>(address);
    case INT16:
      return load<i16>(address);
    case INT8:
      return load<i8>(address);
    case UINT32:
      return load<u32>(address);
    case UINT16:
      return load<u16>(address);
    case BOOL:  // Pillow's true is a byte of 255.
      return load<u8>(address) != 0;
    default:
      return load<u8>(address);
  }
}

DEVICE f64 load_number(const char* address, i64 type) {
  if (type == FLOAT32) return widen_float32(load<u32>(address));
  if (type == FLOAT64) return load<f64>(address);
  if (type == FLOAT16) return widen_float16(load<u16>(address));
  if (type == BFLOAT16) return widen_float32((u32)load<u16>(address) << 16);
  return type == UINT64 ? (f64)load<u64>(address) : (f64)load_integer(address, type);
}

DEVICE f64 read_number(const Column& column, i64 row) { return load_number(address_of(column, row), column.type); }

DEVICE i64 fraction_bits(i64 type) { return type == FLOAT64 ? 52 : type == FLOAT32 ? 23 : type == FLOAT16 ? 10 : 7; }

// Returns false unless the value is a whole number within int64. 2.0 is 2, but a float so large that a neighbouring
// integer would have been rounded to it could name the wrong image or class.
DEVICE bool read_integer(const Column& column, i64 row, i64* value) {
  const char* address = address_of(column, row);
  if (column.type >= INT64) {
    *value = load_integer(address, column.type);
    return column.type != UINT64 || *value >= 0;
  }
  const f64 number = load_number(address, column.type);
  if (!(fabs(number) < (f64)(2ll << fraction_bits(column.type)))) return false;
  *value = (i64)number;
  return (f64)*value == number;
}

// Rounds the exact sum or difference of two values of a type as that type's own arithmetic would. Adding a large
// constant pushes the surplus bits out; unlike a cast, this flushes no denormals on the GPU.
DEVICE f64 round_as(f64 value, i64 type) {
  if (type != FLOAT32 && type != FLOAT16 && type != BFLOAT16) return value;
  if (LANES == 1 && type == FLOAT32 && fabs(value) < 1e38) return (f64)(float)value + 0.0;
  const i64 top_exponent = type == FLOAT16 ? 15 : 127;
  const i64 exponent = maximum((i64)(bits_of(value) >> 52 & 0x7ff) - 1023, 1 - top_exponent);
  const i64 pusher_exponent = minimum(exponent, top_exponent + 1) + 52 - fraction_bits(type);
  const f64 pusher = from_bits((u64)(pusher_exponent + 1023) << 52 | 1ull << 51);
  const f64 rounded = (value + pusher) - pusher;
  return fabs(rounded) < from_bits((u64)(top_exponent + 1024) << 52) ? rounded : infinity();
}
