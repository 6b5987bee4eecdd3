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

// Sets `differs[n]` to 1 if pixel n of these 64 differs from the one before it. They have SIZE bytes each.
template <int SIZE>
DEVICE void mark_changes(const char* pixels, u8* __restrict__ differs) {
  for (int byte = 0; byte < 64 * SIZE; byte += 64) prefetch(pixels + 2048 + byte);
  for (int pixel = 0; pixel < 64; ++pixel) {
    const char* own = pixels + pixel * SIZE;
    if constexpr (SIZE == 1) differs[pixel] |= load<u8>(own) != load<u8>(own - 1);
    if constexpr (SIZE == 2) differs[pixel] |= load<u16>(own) != load<u16>(own - 2);
    if constexpr (SIZE == 3) differs[pixel] |= (load<u32>(own - 1) >> 8) != (load<u32>(own - 3) & 0xffffff);
    if constexpr (SIZE == 4) differs[pixel] |= load<u32>(own) != load<u32>(own - 4);
    if constexpr (SIZE == 8) differs[pixel] |= load<u64>(own) != load<u64>(own - 8);
  }
}

// A pixel's bytes if a row has no gaps, or else 0. Colours may have a fourth byte, as Pillow stores them.
DEVICE i64 packed_size(const PixelMap& map) {
  if (map.channels == 3)
    return map.channel_stride == 1 && (map.pixel_stride == 3 || map.pixel_stride == 4) ? map.pixel_stride : 0;
  const i64 type = map.type;
  const i64 size = type == INT64 || type == UINT64 || type == FLOAT64   ? 8
                   : type == INT32 || type == UINT32 || type == FLOAT32 ? 4
                   : type == INT8 || type == UINT8 || type == BOOL      ? 1
                                                                        : 2;
  return map.pixel_stride == size ? size : 0;
}

DEVICE void mark_changes(const char* pixels, i64 size, u8* __restrict__ differs) {
  if (size == 1) return mark_changes<1>(pixels, differs);
  if (size == 8) return mark_changes<8>(pixels, differs);
  if (size == 4) return mark_changes<4>(pixels, differs);
  if (size == 3) return mark_changes<3>(pixels, differs);
  if (size == 2) return mark_changes<2>(pixels, differs);
  for (int pixel = 0; pixel < 64; ++pixel) differs[pixel] = 1;
}

// Appends `first + n` to a list for each n of 64 that differs, and returns the list's length. It writes up to 64
// entries whatever their number, since a loop of unforeseeable length costs a CPU more than those.
DEVICE int append_changes(const u8* differs, i32 first, i32* list, int length) {
  u64 changed = 0;
  for (int byte = 0; byte < 8; ++byte)  // The product gathers eight bytes' lowest bits in its top byte.
    changed |= (load<u64>((const char*)differs + 8 * byte) * 0x0102040810204080ull >> 56) << 8 * byte;
  const int end = length + count_bits(changed);
  do {
    for (int entry = 0; entry < 4; ++entry, changed &= changed - 1)
      list[length++] = first + lowest_bit(changed | 1ull << 63);
  } while (changed);
  return end;
}

// A CPU lists the runs of so many pixels, and counts them while they are in its cache.
const int STRETCH_PIXELS = 2048;

// Adds the runs of all but a row's last few pixels, and returns how many pixels that is. The sizes are `packed_size`.
template <typename KeyAt, typename Add>
DEVICE i64 add_runs(const char* target, i64 target_size, const char* predicted, i64 predicted_size, i64 width,
                    KeyAt key_at, Add add) {
  i64 done = 0;
  i64 x = 1;
  while (x + 64 < width) {  // The last pixel's fourth byte may lie outside the array.
    i32 ends[STRETCH_PIXELS];
    int runs = 0;
    for (const i64 stop = minimum(x + STRETCH_PIXELS, width - 1); x + 64 <= stop; x += 64) {
      u8 differs[64] = {};
      mark_changes(target + x * target_size, target_size, differs);
      mark_changes(predicted + x * predicted_size, predicted_size, differs);
      runs = append_changes(differs, x, ends, runs);
    }
    for (int run = 0; run < runs; done = ends[run++]) add(key_at(ends[run] - 1), ends[run] - done);
  }
  add(key_at(x - 1), x - done);
  return x;
}

// Each image's pixels, row after row, are cut into `bands`, and each of those is an item. A band may end within a row,
// since flattened labels have only one.
GROUP_KERNEL(count_label_pairs, const PixelMap* __restrict__ targets, const PixelMap* __restrict__ predictions,
             i64 has_rims, i64 bands, PairTables tables) {
  FOR_EACH_GROUP(item) {
    const i64 image = item / bands;
    const PixelMap target = targets[image];
    const PixelMap predicted = predictions[image];
    if (broadcast(atomic_load(&tables.entries[image])) > 1ll << (tables.bits - 1)) continue;  // It is of no use.
    const i64 area = target.height * target.width;
    const bool rows_adjoin = target.row_stride == target.width * target.pixel_stride &&
                             predicted.row_stride == target.width * predicted.pixel_stride;
    const i64 row_length = rows_adjoin ? area : target.width;
    const i64 end = area * (item % bands + 1) / bands;
    PairCache cache = {};
    for (i64 first = area * (item % bands) / bands, width; first < end; first += width) {
      const i64 row = first / row_length, column = first % row_length;
      width = minimum(row_length - column, end - first);
      const char* target_row = target.data + row * target.row_stride + column * target.pixel_stride;
      const char* predicted_row = predicted.data + row * predicted.row_stride + column * predicted.pixel_stride;
      const auto key_at = [&](i64 x) {
        return pair_key(counted_label(target, target_row + x * target.pixel_stride, has_rims),
                        counted_label(predicted, predicted_row + x * predicted.pixel_stride, has_rims));
      };
      i64 done = 0;
      if constexpr (LANES == 1) {  // A CPU finds the ends of runs in the raw bytes, which takes unaligned loads.
        const auto add = [&](u64 key, u32 pixels) { add_run(cache, tables, image, key, pixels); };
        const i64 target_size = packed_size(target);
        const i64 predicted_size = packed_size(predicted);
        const auto key_of_bytes = [=](i64 x) {
          return pair_key(load<u8>(target_row + x), load<u8>(predicted_row + x));
        };
        if (target.type == UINT8 && predicted.type == UINT8 && target_size == 1 && predicted_size == 1)
          done = add_runs(target_row, 1, predicted_row, 1, width, key_of_bytes, add);
        else
          done = add_runs(target_row, target_size, predicted_row, predicted_size, width, key_at, add);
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
