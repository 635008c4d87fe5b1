// Hopper's asynchronous instructions. Shared memory is addressed by 32-bit offsets throughout.

struct __align__(64) TensorMap { u64 opaque[16]; };

DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// For each thread, by the number of warpgroups that multiply. One more warpgroup feeds them.
constexpr int FEEDER_REGISTERS[] = {0, 0, 40, 32, 24}, MULTIPLIER_REGISTERS[] = {0, 0, 232, 160, 112};
template <int count> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count)); }
template <int count> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count)); }

// Warpgroups use the tensor cores one after another. Named barrier 1 + g lets warpgroup g go.
DEVICE void wait_for_tensor_cores(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
DEVICE void pass_tensor_cores_to(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(1 + group) : "memory"); }

struct Barrier {
  u32 address;
  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
  }
  DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" :: "r"(address), "r"(rank) : "memory");
  }
  // A warp is done with a stage, which so many blocks of its cluster fill together.
  template <int blocks = 1> DEVICE void release(int lane) const {
    if (blocks == 1 && lane == 0) arrive();
    if (blocks > 1 && lane < blocks) arrive_in_block(lane);
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }
  DEVICE void wait(u32 parity) const {
    u32 done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(address), "r"(parity) : "memory");
    } while (!done);
  }
};
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A position in a ring of stages. TMA fills a stage and its readers empty it, each with a barrier.
template <int stages, int stage_bytes> struct Ring {
  static constexpr int BYTES = stages * (stage_bytes + 16);
  u32 base, stage = 0, parity = 0;
  DEVICE u32 data() const { return base + stage * stage_bytes; }
  DEVICE Barrier full() const { return {base + stages * stage_bytes + 16 * stage}; }
  DEVICE Barrier empty() const { return {full().address + 8}; }
  DEVICE void init(u32 readers) const {
    for (Ring at = {base}; !at.parity; at.advance()) at.full().init(1), at.empty().init(readers);
  }
  DEVICE void advance() { if (++stage == stages) stage = 0, parity ^= 1; }
  DEVICE void skip(u32 count) { parity ^= (stage + count) / stages & 1, stage = (stage + count) % stages; }
  DEVICE void begin_filling(u32 bytes = stage_bytes) const { empty().wait(parity ^ 1), full().arrive_expecting(bytes); }
  DEVICE void wait_until_full() const { full().wait(parity); }
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory"); }

// Keeps the compiler from moving uses of wgmma's results above the wait for them.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x) :: "memory"); }
template <class T, int n> DEVICE void pin(T (&values)[n]) { UNROLL for (int i = 0; i < n; i++) pin(values[i]); }

// wgmma's descriptor of swizzled rows of 128 bytes. Further columns lie `panel_bytes` on.
// It counts in 16 bytes. Only its low word varies, so moving it on takes one instruction.
struct Matrix {
  u32 low;
  DEVICE Matrix operator+(u32 bytes) const { return {low + bytes / 16}; }
  DEVICE u64 descriptor() const { return low | 64ull << 32 | 1ull << 62; }
};
DEVICE Matrix matrix_at(u32 address, u32 panel_bytes = 16) { return {(address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16}; }

// wgmma leaves a thread two rows, 8 apart: sum 4 * j + 2 * r + e is column 8 * j + 2 * quad + e of row r.
// This trades sums within each four threads, so that it is column 32 * (j / 4) + 8 * quad + 2 * (j % 4) + e.
template <class T, int n> DEVICE void gather_vectors(T (&sums)[n], int quad) {
  UNROLL for (int bit = 1; bit <= 2; bit++) {
    UNROLL for (int low = 0; low < n; low++) {
      if (low & 4 * bit) continue;
      T &mine = sums[low], &theirs = sums[low + 4 * bit];
      const T received = __shfl_xor_sync(~0u, quad & bit ? mine : theirs, bit);
      mine = quad & bit ? received : mine, theirs = quad & bit ? theirs : received;
    }
  }
}

// Columns that are an odd multiple of 16 apart lie in threads that are two apart. This trades sums between those,
// so that chunks 2c and 2c + 1 hold the two sides of the pairs from 32c on.
template <int distance, class T, int n> DEVICE void gather_pairs(T (&sums)[n], int quad) {
  constexpr int APART = distance / 16;
  // Where 16 pairs have one of their sides, in half chunks.
  auto at = [](int pairs, int side) { return pairs / APART * 2 * APART + pairs % APART + side * APART; };
  const bool upper = quad & 2;
  T paired[n];
  UNROLL for (int c = 0; c < n / 32; c++) {
    const int lower_has = at(2 * c, 0) % 2, upper_has = at(2 * c + 1, 0) % 2 ^ 1;  // the side that needs no trade
    UNROLL for (int i = 0; i < 16; i++) {
      auto held = [&](int pairs, int side) { return sums[at(pairs, side) / 2 * 16 + i]; };
      const T lower_own = held(2 * c, lower_has), lower_lacks = held(2 * c, lower_has ^ 1);
      const T upper_own = held(2 * c + 1, upper_has), upper_lacks = held(2 * c + 1, upper_has ^ 1);
      const T own = upper ? upper_own : lower_own, received = __shfl_xor_sync(~0u, upper ? lower_lacks : upper_lacks, 2);
      const bool swapped = upper ? upper_has : lower_has;
      paired[32 * c + i] = swapped ? received : own, paired[32 * c + 16 + i] = swapped ? own : received;
    }
  }
  UNROLL for (int i = 0; i < n; i++) sums[i] = paired[i];
}

DEVICE float sum_over_quad(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Hands in a warp's share of a sum. The last of the `splits` to arrive gets the whole, added in a fixed order.
template <int splits, class T, int blocks, int n>
DEVICE bool add_up_splits(T (&sums)[blocks][n], T* workspace, int* counters, u32 part, u32 split, int lane) {
  constexpr int VECTORS = blocks * n / 4;
  int4* const shares = (int4*)workspace + part * splits * VECTORS * 32 + lane;
  UNROLL for (int i = 0; i < VECTORS; i++) {
    const T* four = sums[i / (n / 4)] + i % (n / 4) * 4;
    __stcg(shares + (split * VECTORS + i) * 32, {bit_cast<int>(four[0]), bit_cast<int>(four[1]), bit_cast<int>(four[2]), bit_cast<int>(four[3])});
  }
  __threadfence(), __syncwarp();
  if (__shfl_sync(~0u, lane == 0 ? atomicInc((u32*)counters + part, splits - 1) : 0, 0) < splits - 1) return false;
  __threadfence();
  UNROLL for (int i = 0; i < blocks * n; i++) sums[i / n][i % n] = 0;
  _Pragma("unroll 1") for (int other = 0; other < splits; other++) {
    UNROLL for (int i = 0; i < VECTORS; i++) {
      const int4 share = __ldcg(shares + (other * VECTORS + i) * 32);
      T* four = sums[i / (n / 4)] + i % (n / 4) * 4;
      four[0] += bit_cast<T>(share.x), four[1] += bit_cast<T>(share.y), four[2] += bit_cast<T>(share.z), four[3] += bit_cast<T>(share.w);
    }
  }
  return true;
}
