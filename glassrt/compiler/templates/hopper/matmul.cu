// A persistent matmul. One thread feeds a ring of tiles by TMA, and warpgroups multiply them.
// With PINGPONG each warpgroup has a tile of its own, and its epilogue runs under the other's products.
// With SPLITS, several blocks share a tile's steps. The last warp to finish a part of it adds them up.
// The two blocks of a cluster have neighbouring tiles, and each loads half of the operand that they share.

constexpr int TILE_M = 64 * BLOCKS * (PINGPONG ? 1 : GROUPS), CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int LEFT_BYTES = TILE_M * 128, RIGHT_BYTES = TILE_N * 128;
constexpr u32 BAND = 2048 / (TILE_M * CLUSTER_M);  // about so many rows of tiles run together, and share L2
constexpr int LENT_REGISTERS = BLOCKS * TILE_N == 384 ? 8 : 0;  // to each of two warpgroups with the largest tile
using Operands = Ring<STAGES, LEFT_BYTES + RIGHT_BYTES>;

extern "C" __global__ void __launch_bounds__(128 * GROUPS + 128, 1) CLUSTER_DIMS
$signature
{
  extern __shared__ __align__(1024) char shared[];
  launch_dependents();
  Operands ring = {(u32)__cvta_generic_to_shared(shared)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, rank = blockIdx.x % CLUSTER;
  if (threadIdx.x == 0) ring.init(CLUSTER * 4 * (PINGPONG ? 1 : GROUPS)), publish_barriers();
  if (threadIdx.x == 32) prefetch(left0), prefetch(right);
  if (CLUSTER > 1) sync_cluster(); else __syncthreads();

  $sizes
  const u32 down = (rows - 1) / (TILE_M * CLUSTER_M) + 1, across = (columns - 1) / (TILE_N * CLUSTER_N) + 1;
  const u32 tiles = batches * down * across * SPLITS, first_tile = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
  const u32 band = (down - 1) / max(1u, (down + BAND / 2) / BAND) + 1;  // each band loads all the weights anew
  struct Place { int batch, row_tile, column_tile; };
  auto place_of = [&](u32 tile) {
    tile /= SPLITS;
    $direction
    const u32 batch = batches > 1 ? tile / (down * across) : 0, within = tile - batch * down * across;
    const u32 top = within / (band * across) * band, height = min(band, down - top), rest = within - top * across;
    return Place{int(batch), int((top + rest % height) * CLUSTER_M + rank % CLUSTER_M), int(rest / height * CLUSTER_N + rank % CLUSTER_N)};
  };
  wait_for_earlier_kernels();
  $after_wait

  if (warp >= 4 * GROUPS) {
    give_up_registers<FEEDER_REGISTERS[GROUPS] - 2 * LENT_REGISTERS>();
    if (threadIdx.x == 128 * GROUPS) {
      for (u32 tile = first_tile; tile < tiles; tile += stride) {
        const auto [batch, row_tile, column_tile] = place_of(tile);
        for (int step = tile % SPLITS * steps, end = step + steps; step < end; step++, ring.advance()) {
          ring.begin_filling();
          const u32 left_tile = ring.data(), right_tile = left_tile + LEFT_BYTES;
          $loads
        }
      }
    }
    __syncwarp();
  } else {
    take_registers<MULTIPLIER_REGISTERS[GROUPS] + LENT_REGISTERS>();
    const int group = warp / 4, first_block = PINGPONG ? 0 : group * BLOCKS;
    if (PINGPONG && group == 1) ring.skip(steps), pass_tensor_cores_to(0);
    for (u32 tile = first_tile + (PINGPONG ? group * stride : 0); tile < tiles; tile += stride * (PINGPONG ? 2 : 1)) {
      const auto [batch, row_tile, column_tile] = place_of(tile);
      const int thread_row = 64 * first_block + warp % 4 * 16 + lane / 4, quad = lane % 4;
      Sum total[BLOCKS][TILE_N / 2];
      auto multiply = [&](Sum (&sums)[TILE_N / 2], int block, bool accumulate) {
        const Matrix a = matrix_at(ring.data()) + (first_block + block) * 64 * 128, b = matrix_at(ring.data()) + LEFT_BYTES;
        UNROLL for (int i = 0; i < 4; i++) mma(sums, a + 32 * i, b + 32 * i, accumulate || i);
      };
      if (PINGPONG) wait_for_tensor_cores(group);
      if constexpr (PROMOTE) {
        // Tensor cores keep about 14 bits of a sum of FP8 products, so each step's sum moves to FP32.
        UNROLL for (int i = 0; i < BLOCKS * TILE_N / 2; i++) total[i / (TILE_N / 2)][i % (TILE_N / 2)] = 0;
        for (int step = 0; step < steps; step++, ring.advance()) {
          ring.wait_until_full();
          UNROLL for (int block = 0; block < BLOCKS; block++) {
            Sum part[TILE_N / 2];
            mma_fence(), multiply(part, block, false), mma_commit(), mma_wait<0>(), pin(part);
            if (block == BLOCKS - 1) ring.empty().release<CLUSTER>(lane);
            UNROLL for (int i = 0; i < TILE_N / 2; i++) total[block][i] += part[i];
          }
        }
        if (PINGPONG) pass_tensor_cores_to(1 - group);
      } else {
        Barrier previous = ring.empty();
        for (int step = 0; step < steps; step++, ring.advance()) {
          ring.wait_until_full(), mma_fence();
          UNROLL for (int block = 0; block < BLOCKS; block++) multiply(total[block], block, step > 0);
          mma_commit(), mma_wait<1>();
          if (step > 0) previous.release<CLUSTER>(lane);
          previous = ring.empty();
        }
        if (PINGPONG) pass_tensor_cores_to(1 - group);
        mma_wait<0>(), pin(total), previous.release<CLUSTER>(lane);
      }
      if (PINGPONG) ring.skip(steps);
      $splits
      if (!VECTORS_FROM_TMA) UNROLL for (int block = 0; block < BLOCKS; block++) gather_vectors(total[block], quad);
      $epilogue
    }
  }
  if (CLUSTER > 1) sync_cluster();  // the other block may still arrive at this one's barriers
}
