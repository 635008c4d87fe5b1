// Attention for a few queries. A cluster takes 8 rows that share their keys, and its warps split those keys.
// Each warp sends its part of a row into the shared memory of the block that finishes that row.

constexpr int ROWS = 8, PARTS = BLOCKS * WARPS, WARP_KEYS = 16 * CHUNKS;
constexpr int KEY_PIECES = (WIDTH + 31) / 32, VALUE_PANELS = (VALUE_WIDTH + 63) / 64;
constexpr int TEAM = PARTS < 32 ? PARTS : 32;  // threads that add up 8 columns of a row
constexpr float LOG2_E = 1.4426950408889634f;
struct Part { float4 total[16 * VALUE_PANELS], peak_and_mass; };

DEVICE void send(float4* to, int block, float4 x) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }"
               :: "r"(u32(__cvta_generic_to_shared(to))), "r"(block), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w) : "memory");
}

extern "C" __global__ void __cluster_dims__(BLOCKS) __launch_bounds__(32 * WARPS, 1)
$signature
{
  extern __shared__ __align__(16) Part parts[][PARTS];
  launch_dependents();
  $sizes
  asm volatile("barrier.cluster.arrive.relaxed;");  // a block's memory exists once it has started
  wait_for_earlier_kernels();
  $after_wait

  const int rank = blockIdx.x % BLOCKS, row_tiles = (rows + ROWS - 1) / ROWS;
  const int key_head = blockIdx.x / BLOCKS / row_tiles, first_row = blockIdx.x / BLOCKS % row_tiles * ROWS;
  const int own_part = rank * WARPS + threadIdx.x / 32, g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int row = min(first_row + g, rows - 1);

  // The keys that the row sees. `plain` says that the mask adds nothing to their scores.
  struct { int first, end; bool plain; } span;
  {
    $span
  }
  Operand q[KEY_PIECES][8];
  {
    $queries
  }
  const int first = __reduce_min_sync(~0u, span.first), end = __reduce_max_sync(~0u, span.end);
  float total[8 * VALUE_PANELS][4] = {}, peak = -INFINITY, mass = 0;
  for (int first_key = first + own_part * WARP_KEYS; first_key < end; first_key += PARTS * WARP_KEYS) {
    // Beyond its end a cache may hold NaN, which no weight hides. So those keys are not read.
    auto key_at = [&](int offset) { return first_key + offset < end ? first_key + offset : keys; };
    Operand k[2 * CHUNKS][KEY_PIECES][8], v[2 * CHUNKS][2 * VALUE_PANELS][8] = {};
    UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
      const int position = key_at(8 * j + g);
      $keys
    }
    UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
      const int position = key_at(8 * j + g);
      $values
    }
    __syncwarp();  // or the assembler delays the values' loads to save registers

    float scores[4 * CHUNKS], top = peak;
    UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
      float sums[4] = {};
      UNROLL for (int i = 0; i < 2 * KEY_PIECES; i++)
        warp_mma(Operand(), sums, four_of(q[i / 2] + i % 2 * 4), {}, four_of(k[j][i / 2] + i % 2 * 4));
      scores[2 * j] = sums[0], scores[2 * j + 1] = sums[1];
    }
    UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
      $scale
    }
    if (!span.plain) {
      UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
        const int position = key_at(j / 2 * 8 + 2 * quad + j % 2);
        $masks
      }
    }
    UNROLL for (int j = 0; j < 4 * CHUNKS; j++) {
      const int position = first_key + j / 2 * 8 + 2 * quad + j % 2;
      if (position < span.first || position >= span.end) scores[j] = -INFINITY;
      top = fmaxf(top, scores[j]);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1)), top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
    const float shift = top == -INFINITY ? 0 : top, decay = quick_exp2((peak - shift) * LOG2_E);
    peak = top, mass *= decay;
    UNROLL for (int j = 0; j < 4 * CHUNKS; j++) scores[j] = quick_exp2((scores[j] - shift) * LOG2_E), mass += scores[j];

    // A thread's sum e of product i is column 32 * (i / 4) + 8 * quad + 2 * (i % 4) + e of the values.
    UNROLL for (int i = 0; i < 8 * VALUE_PANELS; i++) {
      total[i][0] *= decay, total[i][1] *= decay;
      UNROLL for (int j = 0; j < 4 * CHUNKS; j += 4) {
        const uint2 weights = {Operand::pack(scores[j], scores[j + 1]), Operand::pack(scores[j + 2], scores[j + 3])};
        warp_mma(Operand(), total[i], weights, {}, transposed(v[j / 2][i / 4] + i % 4 * 2, v[j / 2 + 1][i / 4] + i % 4 * 2));
      }
    }
  }
  mass = sum_over_quad(mass);

  asm volatile("barrier.cluster.wait;" ::: "memory");
  if (first_row + g < rows) {
    Part& part = parts[g / BLOCKS][own_part];
    if (quad == 0) send(&part.peak_and_mass, g % BLOCKS, {peak, mass});
    UNROLL for (int i = 0; i < 8 * VALUE_PANELS; i += 2)
      send(part.total + i / 4 * 8 + 2 * quad + i % 4 / 2, g % BLOCKS, {total[i][0], total[i][1], total[i + 1][0], total[i + 1][1]});
  }
  sync_cluster();

  // A warp's teams all have the same row, so they leave together.
  for (int item = threadIdx.x / TEAM; item < ROWS / BLOCKS * 8 * VALUE_PANELS; item += 32 * WARPS / TEAM) {
    const int slot = item / (8 * VALUE_PANELS), piece = item % (8 * VALUE_PANELS), row = first_row + slot * BLOCKS + rank;
    if (row >= rows) break;
    const Part* const own = parts[slot] + threadIdx.x % TEAM;
    float top = -INFINITY, sums[9] = {};  // the last is the mass
    UNROLL for (int i = 0; i < PARTS; i += TEAM) top = fmaxf(top, own[i].peak_and_mass.x);
    UNROLL for (int bit = 1; bit < TEAM; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
    const float shift = top == -INFINITY ? 0 : top;
    UNROLL for (int i = 0; i < PARTS; i += TEAM) {
      const float4 low = own[i].total[2 * piece], high = own[i].total[2 * piece + 1], both = own[i].peak_and_mass;
      const float decay = quick_exp2((both.x - shift) * LOG2_E), terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w, both.y};
      UNROLL for (int e = 0; e < 9; e++) sums[e] += terms[e] * decay;
    }
    UNROLL for (int bit = 1; bit < TEAM; bit *= 2) {
      UNROLL for (int e = 0; e < 9; e++) sums[e] += __shfl_xor_sync(~0u, sums[e], bit);
    }
    if (threadIdx.x % TEAM) continue;
    {
      $sink
    }
    float result[8];
    UNROLL for (int e = 0; e < 8; e++) result[e] = ZERO_MASKED_ROWS && !(sums[8] > 0) ? 0 : sums[e] * (1 / sums[8]);
    $epilogue
  }
}
