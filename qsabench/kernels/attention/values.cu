// The values' codes and gains, and the rest of a ValueTile. This runs after quantise.cu, since the keys'
// scales limit the gains. cuda.py supplies the constants in capitals.

// A thread's part of a tile: four channels of 16 keys. Eight neighbouring lanes have all of those channels.
template <typename T, int WIDTH, bool CAUSAL>
struct Patch {
  Pack<T, 4> packs[16];
  float centres[4], factors[4];

  static __device__ __forceinline__ int lane() { return threadIdx.x % RANGE_PARTS; }
  static __device__ __forceinline__ int quad() { return threadIdx.x / RANGE_PARTS; }
  // Keys 4 * n to 4 * n + 3 are neighbours.
  static __device__ __forceinline__ int key(int i) { return key_at(16 * lane() + i); }

  // Keys past the end get no weight, so any value will do for them.
  template <bool PACKED>
  __device__ __forceinline__ void read(View<T, 4> v, int head, int first, int tokens) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      packs[i] = v.template load<PACKED>(min(first + key(i), tokens - 1), head, 4 * quad());
    }
  }

  // If there is a `grid`, it gets each channel's step and centre, ready for the rotation back.
  __device__ __forceinline__ void find_grid(const float2* ranges, float2* grid) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float2 range = __ldg(ranges + lane() * WIDTH + 4 * quad() + c);
      const float low = -largest_of_lanes<RANGE_PARTS>(range.x);
      const float high = largest_of_lanes<RANGE_PARTS>(range.y);
      centres[c] = fminf(fmaxf(low, 0.0f), high);
      const float reach = larger(high - centres[c], centres[c] - low);
      factors[c] = __frcp_rn(larger(reach, TINY));
      if (grid && lane() == 0) grid[4 * quad() + c] = {reach * (UNIT_GAIN / 127 / 4), centres[c] / 4};
    }
  }

  // A key's values as parts of their channels' reach.
  __device__ __forceinline__ void find_parts(float (&parts)[4], int i) const {
    // Finding them twice saves 32 registers, so the compiler must not see that they are the same.
    unsigned long long bits;
    memcpy(&bits, &packs[i], sizeof(bits));
    asm volatile("" : "+l"(bits));
    Pack<T, 4> pack;
    memcpy(&pack, &bits, sizeof(bits));
    rotate_value(parts, pack);
#pragma unroll
    for (int c = 0; c < 4; ++c) parts[c] = (parts[c] - centres[c]) * factors[c];
  }

  // A NaN is kept here exactly if the range has left it out.
  __device__ __forceinline__ void write_largest(float (&of_keys)[KEY_TILE]) const {
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      Pack<float, 4> largest = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float parts[4];
        find_parts(parts, first + j);
#pragma unroll
        for (float part : parts) largest.at[j] = wider<!CAUSAL>(largest.at[j], fabsf(part));
      }
      *reinterpret_cast<Pack<float, 4>*>(of_keys + key(first)) = largest;
    }
  }

  __device__ __forceinline__ void store(uint8_t* matrix, const float (&of_keys)[KEY_TILE]) const {
    unsigned words[4][4];
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const Pack<float, 4> multipliers = *reinterpret_cast<const Pack<float, 4>*>(of_keys + key(first));
      float parts[4][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) find_parts(parts[j], first + j);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const auto code = [&](int j) { return fmaf(parts[j][c], multipliers.at[j], VALUE_ZERO); };
        words[c][first / 4] = pack_codes<false>(code(0), code(1), code(2), code(3));
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint4 codes{words[c][0], words[c][1], words[c][2], words[c][3]};
      store_codes<KEY_TILE>(matrix, row_of_channel(4 * quad() + c), 16 * lane(), codes);
    }
  }
};

// ---- kernel body ----
const int tokens = v_shape[1], tiles = (tokens + KEY_TILE - 1) / KEY_TILE;
const int head = blockIdx.x % K_HEADS, index = blockIdx.x / K_HEADS % tiles;
const int sequence = blockIdx.x / K_HEADS / tiles;
const size_t place = static_cast<size_t>(sequence) * K_HEADS + head;
ValueTile<WIDTH>& tile = reinterpret_cast<ValueTile<WIDTH>*>(v_tiles)[place * tiles + index];

// The threads are a whole number of times KEY_TILE, and the first of them also take a key each.
const int key = threadIdx.x % KEY_TILE;
const float2 extras = reinterpret_cast<const float2*>(k_extras)[(place * tiles + index) * KEY_TILE + key];
const float key_scale = extras.x, bias = extras.y;
const float least_scale = reinterpret_cast<const Centring<WIDTH>*>(centrings)[place].least_scale;

const View<T, 4> values = sequence_of<4>(v, v_strides, sequence);
Patch<T, WIDTH, CAUSAL> patch;
if (values.packed()) {
  patch.template read<true>(values, head, index * KEY_TILE, tokens);
} else {
  patch.template read<false>(values, head, index * KEY_TILE, tokens);
}
patch.find_grid(reinterpret_cast<const float2*>(ranges) + place * RANGE_PARTS * WIDTH,
                index == 0 ? reinterpret_cast<float2*>(v_grid) + place * WIDTH : nullptr);

__shared__ __align__(16) float of_quads[WIDTH / 4][KEY_TILE], multipliers[KEY_TILE];
patch.write_largest(of_quads[patch.quad()]);
__syncthreads();
if (threadIdx.x < KEY_TILE) {
  float largest = 0.0f;
#pragma unroll
  for (int quad = 0; quad < WIDTH / 4; ++quad) largest = larger(largest, of_quads[quad][key]);
  const float most = fminf(1 / largest, exp2f(GAIN_ROOM * least_scale * key_scale));
  const float gain = fminf(floorf(fmaf(UNIT_GAIN, most, 0x1p-7f)), 255);
  multipliers[key] = gain * (127 / UNIT_GAIN);
  KeyGroup& group = tile.groups[key / KEY_GROUP];
  group.gains[key % KEY_GROUP] = static_cast<uint8_t>(gain);
  tile.terms[row_of_key(key)] = Terms::of_key(bias - log2f(gain / UNIT_GAIN), key_scale);
  // A value that has no code shows in the scale of its group, which is one warp.
  const float shown = __all_sync(~0u, isfinite(largest)) ? key_scale : __int_as_float(0x7fffffff);
  if (key % KEY_GROUP == 0) group.scale = shown;
}
__syncthreads();
patch.store(tile.codes, multipliers);
