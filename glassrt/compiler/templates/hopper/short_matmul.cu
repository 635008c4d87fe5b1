// A matmul that takes a few microseconds, with one tile for each block. Its weights are on their way into
// shared memory before the kernel in front of it has ended. Its rows come by TMA too, unless it COMPUTES them.
// The SPLITS blocks of a cluster share a tile's steps. Each finishes some of the tile's fragments, and gets
// the others' sums for those in its own shared memory. A fragment is a warp's 8 rows of 16 columns.
// wgmma always takes 64 rows. Those past the tile are whatever follows it, and nothing uses their sums.

constexpr int WARPS = (TILE_M + 63) / 64 * 4, LIVE_WARPS = (TILE_M + 15) / 16;
constexpr int FRAGMENTS = LIVE_WARPS * TILE_N / 8, FRAGMENT_BYTES = 8 * 16 * 4;
constexpr int LEFT_BYTES = (TILE_M + 7) / 8 * 1024, RIGHT_BYTES = TILE_N * 128, STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES;
constexpr int MOST_STEPS = (STEPS - 1) / SPLITS + 1;  // of a block
constexpr bool REFILLS = MOST_STEPS > STAGES;
using Operands = Ring<STAGES, STAGE_BYTES>;

// Holds in one lane of the warp, and the compiler knows that.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
DEVICE void send(u32 to, u32 barrier, Sum a, Sum b, Sum c, Sum d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(to), "r"(barrier), "r"(bit_cast<u32>(a)), "r"(bit_cast<u32>(b)), "r"(bit_cast<u32>(c)), "r"(bit_cast<u32>(d)) : "memory");
}
// Asks L2 for this block's share of the weights.
DEVICE void prefetch_share(const void* weights, u32 bytes) {
  const u32 share = ((bytes / 16 - 1) / gridDim.x + 1) * 16, first = blockIdx.x * share;
  if (first < bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"((const char*)weights + first), "r"(min(share, bytes - first)) : "memory");
}
// Where TMA would put that vector of 16 bytes of a row.
template <class T> DEVICE T* place_in_tile(char* shared, u32 row, u32 vector) {
  return (T*)(shared + vector / 8 * STAGE_BYTES + row * 128 + (vector ^ row) % 8 * 16);
}

extern "C" __global__ void __maxnreg__(WARPS > 4 ? 96 : 168) CLUSTER_DIMS
$signature
{
  extern __shared__ __align__(1024) char shared[];
  if (LEAVES_ROOM) launch_dependents();
  Operands ring = {__shfl_sync(~0u, (u32)__cvta_generic_to_shared(shared), 0)};
  const Barrier received = {ring.base + Operands::BYTES};
  const int any_warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warp = u32(any_warp) % WARPS;
  const int thread = threadIdx.x % (32 * WARPS), lane = threadIdx.x % 32, lane_row = lane / 4, quad = lane % 4;
  const int tile = blockIdx.x / SPLITS, rank = blockIdx.x % SPLITS, first_step = rank * STEPS / SPLITS;
  const int steps = STEPS % SPLITS ? (rank + 1) * STEPS / SPLITS - first_step : STEPS / SPLITS;
  if (threadIdx.x == 0) {
    ring.init(WARPS), received.init(1);
    if (SPLITS > 1) received.arrive_expecting((FRAGMENTS - rank + SPLITS - 1) / SPLITS * SPLITS * FRAGMENT_BYTES);
    publish_barriers();
  }
  $prefetch_maps
  if (COMPUTES && any_warp < WARPS) {  // a last step may reach past the rows' end
    for (int row = thread / 8; row < TILE_M; row += 4 * WARPS) *place_in_tile<int4>(shared, row, 8 * (STAGES - 1) + thread % 8) = {};
  }
  $sizes
  __syncthreads();
  // Only the barriers need to be seen, and a release would wait for all of memory.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");

  if (any_warp >= WARPS + !COMPUTES) return wait_for_earlier_kernels();  // it only keeps other blocks away
  if (any_warp == (COMPUTES ? 0 : WARPS)) {  // a further warp would cost the others their registers
    auto load_weights = [&](const Operands& stage, int step) {
      $weights
    };
    struct Box { const TensorMap* map; int at[COORDINATES]; };
    auto rows_of = [&](int step) -> Box {
      $box_of_rows
      return {};
    };
    auto load_rows = [&](const Operands& stage, const Box& box) {
      $load_rows
    };
    // Each lane fills one stage. The shuffle keeps the compiler from leaving its arithmetic until after the wait.
    const Operands stage = {ring.base, u32(lane)};
    const bool fills = lane < min(STAGES, steps);
    Box box = rows_of(first_step + (fills ? lane : 0));
    UNROLL for (int i = 0; i < COORDINATES; i++) box.at[i] = __shfl_sync(~0u, box.at[i], lane);
    if (fills) stage.full().arrive_expecting(COMPUTES ? RIGHT_BYTES : STAGE_BYTES), load_weights(stage, first_step + lane);
    $prefetch_weights
    __syncwarp();
    if constexpr (!COMPUTES) {
      wait_for_earlier_kernels(), launch_dependents();
      if (fills) load_rows(stage, box);
      __syncwarp(), ring.skip(STAGES);
      if (REFILLS && is_elected()) for (int i = STAGES; i < steps; i++, ring.advance()) {
        box = rows_of(first_step + i);
        ring.begin_filling(), load_rows(ring, box), load_weights(ring, first_step + i);
      }
      return;
    }
  }

  $constants
  // Started sooner, the next kernel's blocks would pile up in what little room the last two have left.
  wait_for_earlier_kernels(), launch_dependents();
  $operands
  $after_wait
  if constexpr (COMPUTES) {
    $compute_rows
    asm volatile("fence.proxy.async.shared::cta; bar.sync 1, %0;" :: "n"(32 * WARPS) : "memory");
  }
  Sum total[TILE_N / 2];
  Barrier previous = ring.empty();
  _Pragma("unroll 24") for (int step = 0; step < MOST_STEPS; step++, ring.advance()) {
    if (step == MOST_STEPS - 1 && steps < MOST_STEPS) break;
    const Matrix a = matrix_at(ring.data()), b = a + LEFT_BYTES;
    ring.wait_until_full(), mma_fence();
    UNROLL for (int i = 0; i < 4; i++) mma(total, a + (warp / 4 * 64 * 128 + 32 * i), b + 32 * i, step > 0 || i);
    mma_commit();
    if (REFILLS) {
      mma_wait<1>();
      if (step > 0 && lane == 0) previous.arrive();
      previous = ring.empty();
    }
  }
  mma_wait<0>(), pin(total);

  // Fragment `warp + LIVE_WARPS * i` is the warp's row half i % 2, in the tile's 16 columns number i / 2.
  auto own = [&](int i, int e) { return total[i / 2 * 8 + e / 2 * 4 + i % 2 * 2 + e % 2]; };
  Sum sums[PASSES][4];
  if constexpr (SPLITS == 1) {
    UNROLL for (int i = 0; i < 4 * PASSES; i++) sums[i / 4][i % 4] = own(i / 4, i % 4);
  } else {
    constexpr int INBOX = Operands::BYTES + 16;
    if (warp < LIVE_WARPS) UNROLL for (int i = 0; i < TILE_N / 8; i++) {
      const u32 fragment = warp + LIVE_WARPS * i, owner = fragment % SPLITS;
      const u32 slot = ring.base + INBOX + (fragment - owner + rank) * FRAGMENT_BYTES + 16 * lane;
      send(in_block(slot, owner), in_block(received.address, owner), own(i, 0), own(i, 1), own(i, 2), own(i, 3));
    }
    received.wait(0);
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int first = min(warp + WARPS * pass, (FRAGMENTS - 1) / SPLITS) * SPLITS;
      UNROLL for (int source = 0; source < SPLITS; source++) {
        const auto part = ((const Vector<Sum, 4>*)(shared + INBOX + (first + source) * FRAGMENT_BYTES))[lane];
        UNROLL for (int e = 0; e < 4; e++) sums[pass][e] = source ? sums[pass][e] + part[e] : part[e];
      }
    }
  }
  $epilogue
}
