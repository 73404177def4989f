// silu(gate) * up / scale as float8 e4m3, one tile a threadgroup. plain.py has the roundings. tiling.py has
// the order of the tiles, and supplies the constants in capitals.

namespace qsabench {

// Rounds to nearest even and saturates at 448. Metal has no such type.
METAL_FUNC uchar to_e4m3(float value) {
  const uint bits = as_type<uint>(value);
  const uint magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return 0x7f;
  const float size = metal::min(as_type<float>(magnitude), 448.0f);
  // The exponent's bias goes from 127 to 7, and the mantissa loses 20 bits.
  const uint rebased = as_type<uint>(size) - (120u << 23);
  const uint normal = (rebased + 0x7ffffu + (rebased >> 20 & 1u)) >> 20;
  // Below 2^-6 the steps are all 2^-9.
  const uint code = size < 0.015625f ? static_cast<uint>(metal::rint(size * 512.0f)) : normal;
  return static_cast<uchar>(code | (bits >> 24 & 0x80u));
}

template <typename T>
METAL_FUNC uchar quantise(T gate, T up, float factor) {
  const float wide = static_cast<float>(gate);
  const T activation = static_cast<T>(wide / (1.0f + metal::precise::exp(-wide)));
  const T product = static_cast<T>(static_cast<float>(activation) * static_cast<float>(up));
  return to_e4m3(static_cast<float>(product) * factor);
}

struct Place {
  uint token;
  uint column;
};

// The first element of a tile that is not flattened. `firsts` and `seconds` count the tiles along the
// axes, in the loop order.
template <int TILE_TOKENS, int TILE_COLUMNS, bool SWAPPED, int BAND>
METAL_FUNC Place corner(uint tile, uint firsts, uint seconds) {
  const uint band = BAND > 1 ? static_cast<uint>(BAND) : firsts;
  const uint start = tile / seconds / band * band;
  const uint within = tile - start * seconds;
  const uint height = metal::min(firsts - start, band);
  const uint first = start + within % height;
  const uint second = within / height;
  return Place{(SWAPPED ? second : first) * TILE_TOKENS, (SWAPPED ? first : second) * TILE_COLUMNS};
}

}  // namespace qsabench

// ---- kernel body ----
constexpr uint AREA = TILE_TOKENS * TILE_COLUMNS;
const uint tokens = sizes[0];
const uint width = sizes[1];
const uint tile = threadgroup_position_in_grid.x;
const float factor = 1.0f / scale[0];

qsabench::Place origin = {0, 0};
if (!FLATTENED) origin = qsabench::corner<TILE_TOKENS, TILE_COLUMNS, SWAPPED, BAND>(tile, sizes[2], sizes[3]);

// A vector must not cross the end of a row, so other widths go element by element.
const bool whole = width % VECTOR == 0;
const uint length = whole ? VECTOR : 1;
for (uint index = thread_position_in_threadgroup.x * length; index < AREA; index += THREADS * length) {
  const uint position = tile * AREA + index;
  uint token = origin.token + index / TILE_COLUMNS;
  uint column = origin.column + index % TILE_COLUMNS;
  if (FLATTENED) {
    token = SWAPPED ? position % tokens : position / width;
    column = SWAPPED ? position / tokens : position % width;
  }
  if (token >= tokens || column >= width) continue;

  const size_t to = static_cast<size_t>(token) * width + column;
  const size_t from = to + static_cast<size_t>(token) * width;
  if (!whole) {
    codes[to] = qsabench::quantise<T>(x[from], x[from + width], factor);
    continue;
  }
  // Neighbouring loads with no store between them, which the compiler may merge. A cast to a vector type
  // would assume an alignment that a slice of a larger array need not have.
  T gates[VECTOR];
  T ups[VECTOR];
#pragma clang loop unroll(full)
  for (int i = 0; i < VECTOR; ++i) {
    gates[i] = x[from + i];
    ups[i] = x[from + width + i];
  }
#pragma clang loop unroll(full)
  for (int i = 0; i < VECTOR; ++i) codes[to + i] = qsabench::quantise<T>(gates[i], ups[i], factor);
}
