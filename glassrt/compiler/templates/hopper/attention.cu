// Flash attention. One warp feeds queries, keys and values by TMA, and each warpgroup has 64 queries.
// Warpgroups use the tensor cores in turn, and each runs its softmax under the others' products.
// The two blocks of a cluster have the same keys and values, and each loads half of them.

constexpr int QUERIES = 64 * GROUPS, KEY_PANELS = (KEY_BYTES + 127) / 128, VALUE_PANELS = (VALUE_WIDTH + 63) / 64;
constexpr int PANEL_BYTES = KEYS * 128, QUERY_BYTES = QUERIES * 128 * KEY_PANELS, CLUSTER = CLUSTER_HEADS * CLUSTER_QUERIES;
constexpr float LOG2_E = 1.4426950408889634f, LARGEST_WEIGHT = 32768, STEEP_DECAY = 1.f / 256;
// So many of a step's keys are weighed while the step before still multiplies its last values.
constexpr int EARLY_KEYS = GROUPS < 4 ? KEYS / 40 * 16 : 0;
using KeyRing = Ring<STAGES, PANEL_BYTES * (KEY_PANELS > VALUE_PANELS ? KEY_PANELS : VALUE_PANELS)>;

extern "C" __global__ void __launch_bounds__(128 * GROUPS + 128, 1) CLUSTER_DIMS
$signature
{
  extern __shared__ __align__(1024) char shared[];
  launch_dependents();
  const u32 q_tile = __shfl_sync(~0u, (u32)__cvta_generic_to_shared(shared), 0);  // for a uniform register
  KeyRing ring = {q_tile + QUERY_BYTES};
  const Barrier q_full = {ring.base + KeyRing::BYTES}, q_empty = {q_full.address + 8};
  int2& visible_keys = *(int2*)(shared + QUERY_BYTES + KeyRing::BYTES + 16);  // first key, and steps
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, rank = blockIdx.x % CLUSTER;
  if (threadIdx.x == 0) ring.init(CLUSTER * 4 * GROUPS), q_full.init(1), q_empty.init(4 * GROUPS), publish_barriers();
  if (threadIdx.x == 32) prefetch(q), prefetch(k), prefetch(v);
  if (CLUSTER > 1) sync_cluster(); else __syncthreads();

  $sizes
  const u32 down = (queries - 1) / (QUERIES * CLUSTER_QUERIES) + 1, across = heads / CLUSTER_HEADS, tiles = down * across;
  const u32 cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER, band = (heads_together - 1) / CLUSTER_HEADS + 1;
  // Late queries tend to see the most keys, so they go first, and blocks take rounds in a zigzag.
  auto tile_in = [&](u32 round) { return round * clusters + (round % 2 ? clusters - 1 - cluster : cluster); };
  struct Place { int head, query_tile; };
  auto place_of = [&](u32 tile, int rank) {
    const u32 first = tile / (band * down) * band, count = min(band, across - first), rest = tile - first * down;
    return Place{int((first + rest % count) * CLUSTER_HEADS + rank % CLUSTER_HEADS),
                 int((down - 1 - rest / count) * CLUSTER_QUERIES + rank % CLUSTER_QUERIES)};
  };
  // The keys that a query sees. `plain` says that the mask adds nothing to their scores.
  struct Span { int first, end; bool plain; };
  auto span_of = [&](int head, int query) {
    Span span;
    $span
    return span;
  };
  wait_for_earlier_kernels();
  $after_wait

  if (warp >= 4 * GROUPS) {
    give_up_registers<FEEDER_REGISTERS[GROUPS]>();
    for (u32 round = 0; warp == 4 * GROUPS && tile_in(round) < tiles; round++) {
      const auto [head, query_tile] = place_of(tile_in(round), rank);
      int first = keys, end = 0;
      UNROLL for (int row = 0; row < CLUSTER * QUERIES; row += 32) {
        const Place place = place_of(tile_in(round), row / QUERIES);
        const Span span = span_of(place.head, min(place.query_tile * QUERIES + row % QUERIES + lane, queries - 1));
        first = min(first, span.first), end = max(end, span.end);
      }
      first = __reduce_min_sync(~0u, first) / 8 * 8, end = __reduce_max_sync(~0u, end);
      const int steps = max(1, (end - first + KEYS - 1) / KEYS);
      // Beyond its length a cache may hold NaN, which no weight hides. Before key 0, TMA gives zeros.
      if (KEYS_GROW) first = min(first, keys - steps * KEYS);
      if (lane == 0) {
        $slabs
        q_empty.wait(round % 2 ^ 1);
        visible_keys = {first, steps};
        q_full.arrive_expecting(QUERY_BYTES);
        UNROLL for (int panel = 0; panel < KEY_PANELS; panel++)
          load_queries(q_tile + panel * QUERIES * 128, q, q_full, PANEL_WIDTH * panel, query_tile * QUERIES, q_slab);
        const int own = KEYS / CLUSTER * rank;
        for (int key = first + own; key < first + steps * KEYS; key += KEYS) {
          ring.begin_filling(KEY_PANELS * PANEL_BYTES);
          UNROLL for (int panel = 0; panel < KEY_PANELS; panel++)
            load_keys(ring.data() + panel * PANEL_BYTES + own * 128, k, ring.full(), PANEL_WIDTH * panel, key, k_slab);
          ring.advance(), ring.begin_filling(VALUE_PANELS * PANEL_BYTES);
          UNROLL for (int panel = 0; panel < VALUE_PANELS; panel++)
            load_keys(ring.data() + panel * PANEL_BYTES + own * 128, v, ring.full(), 64 * panel, key, v_slab);
          ring.advance();
        }
      }
      __syncwarp();
    }
  } else {
    take_registers<MULTIPLIER_REGISTERS[GROUPS]>();
    const int group = warp / 4, thread_row = 16 * warp + lane / 4, quad = lane % 4;
    if (group == GROUPS - 1) pass_tensor_cores_to(0);
    for (u32 round = 0; tile_in(round) < tiles; round++) {
      const auto [head, query_tile] = place_of(tile_in(round), rank);
      // A thread has two rows, 8 apart. Element 4 * j + 2 * r + e is column 8 * j + 2 * quad + e of row r.
      Span spans[2];
      UNROLL for (int r = 0; r < 2; r++) spans[r] = span_of(head, min(query_tile * QUERIES + thread_row + 8 * r, queries - 1));
      const bool plain = spans[0].plain && spans[1].plain;
      const float factor = plain ? SCALE * LOG2_E : LOG2_E;
      float scores[KEYS / 2], total[VALUE_WIDTH / 2] = {}, peak[2] = {-INFINITY, -INFINITY}, mass[2] = {}, shift[2];
      Sum products[KEYS / 2];
      u32 weights[KEYS / 4];

      auto multiply_keys = [&] {
        mma_fence();
        UNROLL for (int i = 0; i < (KEY_BYTES + 31) / 32; i++)
          mma_scores(products, matrix_at(q_tile + 64 * group * 128) + (i / 4 * QUERIES * 128 + i % 4 * 32),
                     matrix_at(ring.data()) + (i / 4 * PANEL_BYTES + i % 4 * 32), i > 0);
        mma_commit();
      };
      auto multiply_values = [&](const KeyRing& values) {
        mma_fence();
        UNROLL for (int i = 0; i < KEYS / 16; i++) {
          mma_values(total, weights + 4 * i, matrix_at(values.data(), PANEL_BYTES) + i * 16 * 128, true);
          if (16 * (i + 1) == EARLY_KEYS) mma_commit();
        }
        mma_commit();
      };
      auto mask = [&](int first_key) {
        pin(products);
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = products[i];
        if (!plain) {
          $masks
        }
        if (first_key < max(spans[0].first, spans[1].first) || first_key + KEYS > min(spans[0].end, spans[1].end)) {
          UNROLL for (int r = 0; r < 2; r++) {
            const u32 offset = first_key + 2 * quad - spans[r].first, length = max(0, spans[r].end - spans[r].first);
            UNROLL for (int i = 0; i < KEYS / 4; i++)
              if (offset + i / 2 * 8 + i % 2 >= length) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
          }
        }
      };
      // Moves the peaks up to this step's scores. Says whether the next step had better do so too.
      auto raise_peaks = [&] {
        bool unsettled = false;
        UNROLL for (int r = 0; r < 2; r++) {
          float top = peak[r];
          UNROLL for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, scores[i / 2 * 4 + 2 * r + i % 2]);
          top = fmaxf(top, __shfl_xor_sync(~0u, top, 1)), top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
          const float base = top == -INFINITY ? 0 : top, decay = quick_exp2((peak[r] - base) * factor);
          unsettled |= top == -INFINITY || (peak[r] > -INFINITY && decay < STEEP_DECAY);
          peak[r] = top, shift[r] = base, mass[r] *= decay;
          UNROLL for (int i = 0; i < VALUE_WIDTH / 4; i++) total[i / 2 * 4 + 2 * r + i % 2] *= decay;
        }
        // A large peak, such as a mask's, would lose its digits in the multiply-add below.
        if (fmaxf(fabsf(shift[0]), fabsf(shift[1])) * factor > 1024) {
          UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] -= shift[i / 2 % 2];
          shift[0] = shift[1] = 0, unsettled = true;
        }
        return __any_sync(~0u, unsettled);
      };
      // Any shift gives the same softmax, as long as the weights fit their type. So a step first tries
      // the earlier peaks, and looks for its own only if that fails.
      bool unsettled = true;
      float sums[2];
      auto weigh = [&](int first, int end) {
        if (first == 0) sums[0] = sums[1] = 0;
        UNROLL for (int i = first / 4; i < end / 4; i++) {
          const float offset = -shift[i % 2] * factor;
          const float left = quick_exp2(fmaf(scores[2 * i], factor, offset)), right = quick_exp2(fmaf(scores[2 * i + 1], factor, offset));
          weights[i] = Operand::pack(left, right), sums[i % 2] += left + right;
        }
      };
      auto softmax = [&] {
        for (bool raises = unsettled;; raises = true) {
          if (raises) unsettled = raise_peaks(), weigh(0, EARLY_KEYS);
          weigh(EARLY_KEYS, KEYS);
          if (raises || __all_sync(~0u, sums[0] + sums[1] < LARGEST_WEIGHT)) break;
        }
        mass[0] += sums[0], mass[1] += sums[1];
      };

      q_full.wait(round % 2);
      const int2 visible = lane == 0 ? visible_keys : int2{};  // in the lane that releases it
      const int first = __shfl_sync(~0u, visible.x, 0), steps = __shfl_sync(~0u, visible.y, 0);
      ring.wait_until_full(), multiply_keys(), mma_wait<0>(), ring.empty().release<CLUSTER>(lane);
      if (steps == 1) q_empty.release(lane);
      mask(first), softmax();
      for (int step = 1; step < steps; step++) {
        ring.advance();
        const KeyRing values = ring;
        ring.advance(), values.wait_until_full(), ring.wait_until_full();
        wait_for_tensor_cores(group), multiply_keys(), multiply_values(values), pass_tensor_cores_to((group + 1) % GROUPS);
        mma_wait<EARLY_KEYS ? 2 : 1>(), ring.empty().release<CLUSTER>(lane);
        if (step == steps - 1) q_empty.release(lane);
        mask(first + step * KEYS);
        if (EARLY_KEYS) {
          mma_wait<1>();
          if (!unsettled) weigh(0, EARLY_KEYS);
        }
        mma_wait<0>(), pin(total), values.empty().release<CLUSTER>(lane);
        softmax();
      }
      ring.advance(), ring.wait_until_full(), multiply_values(ring);
      mma_wait<0>(), pin(total), ring.empty().release<CLUSTER>(lane), ring.advance();

      float result[(VALUE_WIDTH + 31) / 32 * 16] = {};
      UNROLL for (int r = 0; r < 2; r++) {
        mass[r] = sum_over_quad(mass[r]);
        const float inverse = 1 / mass[r];
        UNROLL for (int i = 0; i < VALUE_WIDTH / 4; i++) {
          const int at = i / 2 * 4 + 2 * r + i % 2;
          result[at] = ZERO_MASKED_ROWS && !(mass[r] > 0) ? 0 : total[at] * inverse;
        }
      }
      gather_vectors(result, quad);
      $epilogue
    }
  }
  if (CLUSTER > 1) sync_cluster();  // the other block may still arrive at this one's barriers
}
