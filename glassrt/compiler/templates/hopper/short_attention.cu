// Attention over few keys, when too few tiles of 64 queries would leave most multiprocessors idle.
// A block takes ROWS rows that share their keys, and its warps split those keys. Operands go from memory
// straight into registers, and the warps' parts meet in shared memory. Its holes are those of decoding.cu.

constexpr int OCTETS = 2 * TILES, ROWS = 8 * OCTETS, WARP_KEYS = 16 * CHUNKS;  // a thread has one row of each octet
constexpr int KEY_PIECES = (WIDTH + 31) / 32, VALUE_PANELS = (VALUE_WIDTH + 63) / 64;
constexpr float LOG2_E = 1.4426950408889634f;
// Half h of the 8 columns number p of a panel is at 8 * h + p, so no banks conflict.
struct Part { float4 total[VALUE_PANELS][16], peak_and_mass, padding[3]; };

extern "C" __global__ void __maxnreg__(255)
$signature
{
  extern __shared__ __align__(16) Part parts[][ROWS];
  if (threadIdx.x >= 32 * WARPS) return wait_for_earlier_kernels();  // it only keeps other blocks away
  $sizes
  const int row_tiles = (rows + ROWS - 1) / ROWS, key_head = blockIdx.x / row_tiles, first_row = blockIdx.x % row_tiles * ROWS;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  auto row_of = [&](int octet) { return min(first_row + 8 * octet + g, rows - 1); };
  wait_for_earlier_kernels(), launch_dependents();  // in the order that short_matmul.cu explains
  $after_wait

  // The keys that each row sees. `plain` says that the mask adds nothing to their scores.
  struct { int first, end; bool plain; } spans[OCTETS];
  Operand queries[OCTETS][KEY_PIECES][8];
  int first = keys, end = 0;
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    const int row = row_of(octet);
    auto& span = spans[octet];
    auto& q = queries[octet];
    {
      $span
    }
    {
      $queries
    }
    first = min(first, span.first), end = max(end, span.end);
  }
  if (HAS_SPANS) first = __reduce_min_sync(~0u, first), end = __reduce_max_sync(~0u, end);

  float total[TILES][8 * VALUE_PANELS][4] = {}, peak[OCTETS], mass[OCTETS] = {};
  UNROLL for (int octet = 0; octet < OCTETS; octet++) peak[octet] = -INFINITY;
  for (int first_key = first + warp * WARP_KEYS; first_key < end; first_key += WARPS * WARP_KEYS) {
    // Beyond its end a cache may hold NaN, which no weight hides. So those keys are not read.
    auto key_at = [&](int offset) { return first_key + offset < end ? first_key + offset : keys; };
    auto own_key = [&](int j) { return j / 2 * 8 + 2 * quad + j % 2; };  // whose score this thread has
    auto mask = [&](int octet, float (&scores)[4 * CHUNKS]) {
      const int row = row_of(octet);
      if (!spans[octet].plain) UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
        const int position = key_at(own_key(j));
        $masks
      }
    };
    Operand k[2 * CHUNKS][KEY_PIECES][8], v[2 * CHUNKS][2 * VALUE_PANELS][8] = {};
    UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
      const int position = key_at(8 * j + g);
      $keys
    }
    float biases[OCTETS][4 * CHUNKS] = {};
    if (ONLY_ADDS) UNROLL for (int octet = 0; octet < OCTETS; octet++) mask(octet, biases[octet]);
    UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
      const int position = key_at(8 * j + g);
      $values
    }
    __syncwarp();  // or the assembler delays loads to save registers

    UNROLL for (int tile = 0; tile < TILES; tile++) {
      float both[2][4 * CHUNKS], decays[2];
      UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
        float sums[4] = {};
        UNROLL for (int i = 0; i < 2 * KEY_PIECES; i++) {
          const int at = i % 2 * 4;
          warp_mma(Operand(), sums, four_of(queries[2 * tile][i / 2] + at), four_of(queries[2 * tile + 1][i / 2] + at), four_of(k[j][i / 2] + at));
        }
        UNROLL for (int e = 0; e < 4; e++) both[e / 2][2 * j + e % 2] = sums[e];
      }
      UNROLL for (int r = 0; r < 2; r++) {
        const int octet = 2 * tile + r;
        auto& scores = both[r];
        UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
          $scale
          if (ONLY_ADDS) scores[j] += biases[octet][j];
        }
        if (!ONLY_ADDS) mask(octet, scores);
        float top = peak[octet];
        UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
          const int position = first_key + own_key(j);
          if (position < spans[octet].first || position >= spans[octet].end) scores[j] = -INFINITY;
          top = fmaxf(top, scores[j]);
        }
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 1)), top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
        const float shift = top == -INFINITY ? 0 : top;
        decays[r] = quick_exp2((peak[octet] - shift) * LOG2_E), peak[octet] = top, mass[octet] *= decays[r];
        UNROLL for (int j = 0; j < 4 * CHUNKS; j++) scores[j] = quick_exp2((scores[j] - shift) * LOG2_E), mass[octet] += scores[j];
      }
      // A thread's sum e of product i is column 32 * (i / 4) + 8 * quad + 2 * (i % 4) + e of the values.
      UNROLL for (int i = 0; i < 8 * VALUE_PANELS; i++) {
        if (!ONE_TRIP) UNROLL for (int e = 0; e < 4; e++) total[tile][i][e] *= decays[e / 2];
        UNROLL for (int j = 0; j < 4 * CHUNKS; j += 4) {
          auto weights = [&](int r) { return uint2{Operand::pack(both[r][j], both[r][j + 1]), Operand::pack(both[r][j + 2], both[r][j + 3])}; };
          warp_mma(Operand(), total[tile][i], weights(0), weights(1), transposed(v[j / 2][i / 4] + i % 4 * 2, v[j / 2 + 1][i / 4] + i % 4 * 2));
        }
      }
    }
    if (ONE_TRIP) break;
  }

  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    Part& part = parts[warp][8 * octet + g];
    const float whole = sum_over_quad(mass[octet]);
    if (quad == 0) part.peak_and_mass = {peak[octet], whole};
    UNROLL for (int i = 0; i < 8 * VALUE_PANELS; i += 2) {
      const float *left = total[octet / 2][i] + octet % 2 * 2, *right = total[octet / 2][i + 1] + octet % 2 * 2;
      part.total[i / 8][i % 4 * 4 + i % 8 / 4 * 4 + quad] = {left[0], left[1], right[0], right[1]};
    }
  }
  __syncthreads();

  for (int item = threadIdx.x; item < ROWS * 8 * VALUE_PANELS; item += 32 * WARPS) {
    const int slot = item / (8 * VALUE_PANELS), piece = item % (8 * VALUE_PANELS), row = first_row + slot;
    if (row >= rows) break;
    float top = -INFINITY, sums[9] = {};  // the last is the mass
    UNROLL for (int i = 0; i < WARPS; i++) top = fmaxf(top, parts[i][slot].peak_and_mass.x);
    const float shift = top == -INFINITY ? 0 : top;
    UNROLL for (int i = 0; i < WARPS; i++) {
      const float4* const own = parts[i][slot].total[piece / 8] + piece % 8;
      const float4 low = own[0], high = own[8], both = parts[i][slot].peak_and_mass;
      const float decay = quick_exp2((both.x - shift) * LOG2_E), terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w, both.y};
      UNROLL for (int e = 0; e < 9; e++) sums[e] += terms[e] * decay;
    }
    {
      $sink
    }
    float result[8];
    UNROLL for (int e = 0; e < 8; e++) result[e] = ZERO_MASKED_ROWS && !(sums[8] > 0) ? 0 : sums[e] * (1 / sums[8]);
    $epilogue
  }
}
