// A few rows times packed weights. A block takes a few columns, and its warps split the sum.
// Weights go from memory to registers, the first of them before the wait, and are unpacked there.

constexpr int FIELDS = 16 / BITS, ROWS = 8 * ROW_TILES, POSITIONS = 16 * TILES / SIDES;
struct Span { u32 words[4]; half zero, scale; };  // 8 words of one column

DEVICE u32 twice(half x) { return pair_of(x, x); }
DEVICE u32 subtract(u32 a, u32 b) { asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE u32 multiply(u32 a, u32 b) { asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
// (words >> right) & mask ^ flipped, for both words.
DEVICE u32 move_bits(u32 words, int right, u32 mask, u32 flipped) {
  words = right < 0 ? words << -right : words >> right;
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(words) : "r"(mask * 0x10001), "r"(flipped));
  return words;
}

DEVICE u32 unpack(const Span& span, int word, int field) {
  const u32 words = span.words[word];
  u32 steps;
  $unpack
  if (HAS_ZEROS) steps = subtract(steps, twice(span.zero));
  return HAS_SCALES ? multiply(steps, twice(span.scale)) : steps;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
$signature
{
  extern __shared__ float parts[][ROWS][16 * TILES + 4];
  launch_dependents();
  $before_wait
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int first_position = blockIdx.x % COLUMN_BLOCKS * POSITIONS, first_row = blockIdx.x / COLUMN_BLOCKS * ROWS;
  Span weights[CHUNKS][TILES][2];
  auto load_weights = [&](int c, int span) {
    UNROLL for (int t = 0; t < TILES; t++) {
      u16 words[2][8];
      $weights
      UNROLL for (int i = 0; i < 8; i++) weights[c][t][i / 4].words[i % 4] = pair_of(words[i / 4][i % 4 * 2], words[i / 4][i % 4 * 2 + 1]);
    }
  };
  const int own_span = 4 * CHUNKS * warp + quad;
  UNROLL for (int c = 0; c < CHUNKS; c++) load_weights(c, own_span + 4 * c);
  $sizes
  wait_for_earlier_kernels();
  $after_wait

  // The columns of the result are the rows of this product.
  float sums[TILES][ROW_TILES][4] = {};
  _Pragma("unroll 1") for (int trip = 0; trip < TRIPS; trip++) {
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const int span = own_span + 4 * (CHUNKS * WARPS * trip + c);
      half x[ROW_TILES][FIELDS][8];
      {
        $rows
      }
      UNROLL for (int t = 0; t < TILES; t++) {
        UNROLL for (int i = 0; i < 2 * FIELDS; i++) {
          auto four = [&](const Span& span) { return uint2{unpack(span, i % 2 * 2, i / 2), unpack(span, i % 2 * 2 + 1, i / 2)}; };
          const uint2 upper = four(weights[c][t][0]), lower = four(weights[c][t][1]);
          UNROLL for (int r = 0; r < ROW_TILES; r++) warp_mma(half(), sums[t][r], upper, lower, four_of(x[r][i / 2] + i % 2 * 4));
        }
      }
      if (trip + 1 < TRIPS) load_weights(c, span + 4 * CHUNKS * WARPS);
    }
  }

  UNROLL for (int i = 0; i < TILES * ROW_TILES * 4; i++) {
    const int t = i / 4 / ROW_TILES, r = i / 4 % ROW_TILES, lower = i / 2 % 2;
    parts[warp][8 * r + 2 * quad + i % 2][SIDES == 2 ? lower * POSITIONS + 8 * t + g : 16 * t + 8 * lower + g] = sums[t][r][i % 4];
  }
  __syncthreads();
  for (int item = threadIdx.x; item < min(ROWS, rows - first_row) * POSITIONS; item += 32 * WARPS) {
    const int row = first_row + item / POSITIONS, position = first_position + item % POSITIONS;
    float total[SIDES] = {};
    UNROLL for (int i = 0; i < WARPS * SIDES; i++) total[i % SIDES] += parts[i / SIDES][item / POSITIONS][i % SIDES * POSITIONS + item % POSITIONS];
    $epilogue
  }
}
