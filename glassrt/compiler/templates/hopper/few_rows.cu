// A few rows times constant weights. A block takes a few columns at a time, and its warps split the sum.
// Weights go from memory straight to registers, the first of them before the wait.
// With STAGED, a block first computes its rows into shared memory, norm and all.

constexpr int ROWS = 8 * ROW_TILES, POSITIONS = 16 * TILES / SIDES, THREADS = 32 * WARPS;
struct Span { u32 words[4]; half zero, scale; };  // 16 bytes of one column, with FIELDS * 8 weights
struct Shared {
  float parts[2][WARPS][STAGED ? 4 : ROWS][16 * TILES + 4], statistics[2][16];
  uint4 rows[4][4 * CHUNKS * WARPS * TRIPS * FIELDS + 2];  // only those in use exist
};

DEVICE u32 unpack(const Span& span, int word, int field) {
  u32 pair = span.words[word];
  $unpack
  return pair;
}

DEVICE float sum_over_block(float x, float* room) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) x += __shfl_xor_sync(~0u, x, bit);
  room[threadIdx.x / 32] = x, x = 0;
  __syncthreads();
  UNROLL for (int warp = 0; warp < WARPS; warp++) x += room[warp];
  return x;
}

// In the order of the tensor cores' registers.
DEVICE void stage(uint4* to, const Operand (&x)[8], bool inside) {
  if (inside) *to = {pair_of(x[0], x[1]), pair_of(x[4], x[5]), pair_of(x[2], x[3]), pair_of(x[6], x[7])};
}

DEVICE void prefetch(const void* data, int bytes) {
  _Pragma("unroll 1") for (int at = 128 * threadIdx.x; at < bytes; at += 128 * THREADS) asm volatile("prefetch.global.L1 [%0];" :: "l"((const char*)data + at));
}

extern "C" __global__ void __launch_bounds__(THREADS)
$signature
{
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *(Shared*)memory;
  launch_dependents();
  $before_wait
  const int thread = threadIdx.x, warp = thread / 32, g = thread % 32 / 4, quad = thread % 4;
  const int first_row = STAGED ? 0 : blockIdx.x / BLOCKS * ROWS, own_span = 4 * CHUNKS * warp + quad;
  Span weights[CHUNKS][TILES][2];
  auto load_weights = [&](int c, int column_tile, int span) {
    UNROLL for (int t = 0; t < TILES; t++) {
      Word words[2][8];
      $weights
      UNROLL for (int i = 0; i < 8; i++) weights[c][t][i / 4].words[i % 4] = pair_of(words[i / 4][i % 4 * 2], words[i / 4][i % 4 * 2 + 1]);
    }
  };
  $prefetch
  UNROLL for (int c = 0; c < CHUNKS; c++) load_weights(c, blockIdx.x % BLOCKS, own_span + 4 * c);
  $sizes
  wait_for_earlier_kernels();
  $after_wait

  _Pragma("unroll 1") for (int row = 0; STAGED && row < rows; row++) {
    $stage
    __syncthreads();
  }
  _Pragma("unroll 1") for (int column_tile = blockIdx.x % BLOCKS, turn = 0; column_tile < COLUMN_TILES; column_tile += BLOCKS, turn ^= 1) {
    // The tensor cores' lower rows are free if STAGED, and take the second half of each vector.
    float sums[1 + STAGED][2 * TILES][4] = {};
    _Pragma("unroll 1") for (int trip = 0; trip < TRIPS; trip++) {
      const int next_trip = trip + 1 < TRIPS ? trip + 1 : 0, next_tile = next_trip ? column_tile : column_tile + BLOCKS;
      UNROLL for (int c = 0; c < CHUNKS; c++) {
        const int span = own_span + 4 * (CHUNKS * WARPS * trip + c);
        Operand x[2][FIELDS][8] = {};
        {
          $rows
        }
        UNROLL for (int i = 0; i < 2 * FIELDS; i++) {
          uint2 upper = four_of(x[0][i / 2] + i % 2 * 4), lower = four_of(x[1][i / 2] + i % 2 * 4);
          if (STAGED) {
            const uint4 both = shared.rows[min(g, rows - 1)][span * FIELDS + i / 2];
            upper = {both.x, both.z}, lower = {both.y, both.w};
          }
          UNROLL for (int t = 0; t < 2 * TILES; t++) {
            const Span& own = weights[c][t / 2][t % 2];
            warp_mma(Operand(), sums[STAGED * i % 2][t], upper, lower, {unpack(own, i % 2 * 2, i / 2), unpack(own, i % 2 * 2 + 1, i / 2)});
          }
        }
      }
      // All at once: a wait for one load can be a wait for any later one, as few counters track them.
      if ((TRIPS > 1 || BLOCKS < COLUMN_TILES) && next_tile < COLUMN_TILES) {
        __syncwarp();
        UNROLL for (int c = 0; c < CHUNKS; c++) load_weights(c, next_tile, own_span + 4 * (CHUNKS * WARPS * next_trip + c));
      }
    }

    auto& parts = shared.parts[turn];
    UNROLL for (int t = 0; t < 2 * TILES; t++) {
      const int place = (SIDES == 2 ? t % 2 * POSITIONS + t / 2 * 8 : 8 * t) + 2 * quad;
      UNROLL for (int i = 0; i < 2 * ROW_TILES; i++)
        if (!STAGED || g < 4) parts[warp][g + i / 2 * 8][place + i % 2] = sums[0][t][i] + (STAGED ? sums[STAGED][t][2 + i % 2] : 0);
    }
    __syncthreads();
    _Pragma("unroll 1") for (int item = thread; item < min(ROWS, rows - first_row) * POSITIONS; item += THREADS) {
      const int row = first_row + item / POSITIONS, position = column_tile * POSITIONS + item % POSITIONS;
      float total[SIDES] = {};
      UNROLL for (int i = 0; i < WARPS * SIDES; i++) total[i % SIDES] += parts[i / SIDES][item / POSITIONS][i % SIDES * POSITIONS + item % POSITIONS];
      $epilogue
    }
    if (BLOCKS == COLUMN_TILES) break;
  }
}
