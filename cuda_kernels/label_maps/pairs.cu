// Counts the pixels of each pair of a true and a predicted label, for each image.
//
// Neighbouring pixels mostly have the same pair, so runs are counted and not pixels. A thread adds its runs up in a
// small cache, and from there into the image's hash table.
#include "common/groups.cuh"
#include "label_maps/maps.cuh"

// One open-addressed table for each image. They start at zero, which is no pair's key.
struct PairTables {
  i64 bits;      // A table has 2^bits entries. Once over half are taken it drops new pairs, and is of no use.
  u64* keys;     // [B, 2^bits]
  u32* pixels;   // [B, 2^bits]
  u32* entries;  // [B + 1] how many each table has taken; and how many of all have been listed
};

const i64 KEY_BIAS = 1ll << 31;  // It is added to both labels of a key, which makes them positive.

DEVICE u64 pair_key(i64 target, i64 predicted) { return (u64)(target + KEY_BIAS) << 32 | (u64)(predicted + KEY_BIAS); }
DEVICE u64 pair_hash(u64 key, i64 bits) { return (key ^ key >> 19) * 0x9e3779b97f4a7c15ull >> (64 - bits); }

DEVICE void add_to_table(const PairTables& tables, i64 image, u64 key, u32 pixels) {
  const i64 size = 1ll << tables.bits;
  const i64 first = pair_hash(key, tables.bits);
#pragma unroll 1
  for (i64 probe = 0; probe < size; ++probe) {
    const i64 entry = image * size + ((first + probe) & (size - 1));
    u64 found = atomic_load(&tables.keys[entry]);
    if (!found) {
      if (atomic_load(&tables.entries[image]) > size / 2) return;
      found = atomic_swap_if(&tables.keys[entry], 0ull, key);
      if (!found) atomic_add(&tables.entries[image], 1u);
    }
    if (!found || found == key) return (void)atomic_add(&tables.pixels[entry], pixels);
  }
}

const int PAIR_CACHE_BITS = LANES == 1 ? 10 : 0;  // A GPU's thread keeps one pair, in registers.

struct PairCache {
  u64 keys[1 << PAIR_CACHE_BITS];
  u32 pixels[1 << PAIR_CACHE_BITS];
};

DEVICE void add_run(PairCache& cache, const PairTables& tables, i64 image, u64 key, u32 pixels) {
  const u64 place = pair_hash(key, PAIR_CACHE_BITS + 1) >> 1;
  if (cache.keys[place] != key) {
    if (cache.pixels[place]) add_to_table(tables, image, cache.keys[place], cache.pixels[place]);
    cache.keys[place] = key;
    cache.pixels[place] = 0;
  }
  cache.pixels[place] += pixels;
}

// The labels that `mark_rims` writes are twice as large as any other.
DEVICE i64 counted_label(const PixelMap& map, const char* pixel, bool has_rims) {
  return has_rims ? load<i32>(pixel) : label_at(map, pixel);
}

// Bit n is set if pixel n of these 64 may differ from the one before it. They have SIZE bytes each, without gaps.
template <int SIZE>
DEVICE u64 changed_pixels(const char* pixels) {
  u64 any = 0;
  for (int byte = 0; byte < 64 * SIZE; byte += 8) any |= load<u64>(pixels + byte) ^ load<u64>(pixels + byte - SIZE);
  if (!any) return 0;
  u8 differs[64];
  for (int pixel = 0; pixel < 64; ++pixel) {
    const char* own = pixels + pixel * SIZE;
    if constexpr (SIZE == 1) differs[pixel] = load<u8>(own) != load<u8>(own - 1);
    if constexpr (SIZE == 2) differs[pixel] = load<u16>(own) != load<u16>(own - 2);
    if constexpr (SIZE == 3) differs[pixel] = (load<u32>(own - 1) >> 8) != (load<u32>(own - 3) & 0xffffff);
    if constexpr (SIZE == 4) differs[pixel] = load<u32>(own) != load<u32>(own - 4);
    if constexpr (SIZE == 8) differs[pixel] = load<u64>(own) != load<u64>(own - 8);
  }
  u64 changed = 0;
  for (int byte = 0; byte < 8; ++byte)  // The product gathers eight bytes' lowest bits in its top byte.
    changed |= (load<u64>((const char*)differs + 8 * byte) * 0x0102040810204080ull >> 56) << 8 * byte;
  return changed;
}

// A pixel's bytes if a row has no gaps, or else 0.
DEVICE i64 packed_size(const PixelMap& map) {
  if (map.channels == 3) return map.channel_stride == 1 && map.pixel_stride == 3 ? 3 : 0;
  const i64 type = map.type;
  const i64 size = type == INT64 || type == UINT64 || type == FLOAT64   ? 8
                   : type == INT32 || type == UINT32 || type == FLOAT32 ? 4
                   : type == INT8 || type == UINT8 || type == BOOL      ? 1
                                                                        : 2;
  return map.pixel_stride == size ? size : 0;
}

DEVICE u64 changed_pixels(const char* pixels, i64 size) {
  return size == 1   ? changed_pixels<1>(pixels)
         : size == 8 ? changed_pixels<8>(pixels)
         : size == 4 ? changed_pixels<4>(pixels)
         : size == 3 ? changed_pixels<3>(pixels)
         : size == 2 ? changed_pixels<2>(pixels)
                     : ~0ull;
}

// Each image is cut into `bands` of rows, and each of those is an item.
GROUP_KERNEL(count_label_pairs, const PixelMap* __restrict__ targets, const PixelMap* __restrict__ predictions,
             i64 has_rims, i64 bands, PairTables tables) {
  FOR_EACH_GROUP(item) {
    const i64 image = item / bands;
    const PixelMap target = targets[image];
    const PixelMap predicted = predictions[image];
    const i64 first_row = target.height * (item % bands) / bands;
    i64 rows = target.height * (item % bands + 1) / bands - first_row;
    i64 width = target.width;
    if (target.row_stride == width * target.pixel_stride && predicted.row_stride == width * predicted.pixel_stride)
      width *= rows, rows = width > 0;
    PairCache cache = {};
    for (i64 row = first_row; row < first_row + rows; ++row) {
      const char* target_row = target.data + row * target.row_stride;
      const char* predicted_row = predicted.data + row * predicted.row_stride;
      const auto key_at = [&](i64 x) {
        return pair_key(counted_label(target, target_row + x * target.pixel_stride, has_rims),
                        counted_label(predicted, predicted_row + x * predicted.pixel_stride, has_rims));
      };
      i64 done = 0;
      if constexpr (LANES == 1) {  // A CPU finds the ends of runs in the raw bytes, which takes unaligned loads.
        const i64 target_size = packed_size(target);
        const i64 predicted_size = packed_size(predicted);
        i64 x = 1;
        for (; x + 64 <= width; x += 64) {
          u64 changed = changed_pixels(target_row + x * target.pixel_stride, target_size) |
                        changed_pixels(predicted_row + x * predicted.pixel_stride, predicted_size);
          for (; changed; changed &= changed - 1) {
            const i64 end = x + lowest_bit(changed);
            add_run(cache, tables, image, key_at(end - 1), end - done);
            done = end;
          }
        }
        if (width) add_run(cache, tables, image, key_at(x - 1), x - done);
        done = x;
      }
      for (; done < width; done += LANES) {
        const i64 x = done + lane();
        const u64 key = x < width ? key_at(x) : 0;
        const bool starts_run = shuffle(key, maximum(lane() - 1, 0)) != key || lane() == 0;
        const u64 later_starts = ((u64)ballot(starts_run) | 1ull << LANES) >> (lane() + 1);
        if (starts_run && key) add_run(cache, tables, image, key, 1 + lowest_bit(later_starts));
      }
    }
    for (int place = 0; place < 1 << PAIR_CACHE_BITS; ++place)
      if (cache.pixels[place]) add_to_table(tables, image, cache.keys[place], cache.pixels[place]);
  }
}

// Each entry of the tables is an item. The list is in no order, and ends where it has no more room.
KERNEL(list_label_pairs, PairTables tables, i64 images, i64 room,
       i32* __restrict__ listed) {  // [room, 4] the image, the true label, the predicted one and the pixels
  FOR_EACH(entry) {
    const u64 key = tables.keys[entry];
    if (!key) continue;
    const i64 place = atomic_add(&tables.entries[images], 1u);
    if (place >= room) continue;
    listed[4 * place] = entry >> tables.bits;
    listed[4 * place + 1] = (i64)(key >> 32) - KEY_BIAS;
    listed[4 * place + 2] = (i64)(u32)key - KEY_BIAS;
    listed[4 * place + 3] = tables.pixels[entry];
  }
}
