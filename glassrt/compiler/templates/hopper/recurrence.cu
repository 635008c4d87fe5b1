// A whole recurrent layer. A block keeps the weights of UNITS hidden units in registers, and computes
// their states for ROWS rows of the batch. Its warps share the sum along the state.
//
// States pass between blocks through a log. It is first filled with all ones, which no state has, so the
// data is its own signal, and a handover costs one store and one load.
//
// Blocks that keep their tiles for all times have to run at once. If they have not all started after
// PATIENCE cycles, as on a GPU that is shared, they take one tile and time after another from a queue
// instead, and wait only for work that was taken earlier. Both ways give the same bits.

constexpr int LANES = 16 * LANE_BLOCKS, ROWS = 8 * ROW_BLOCKS, UNITS = LANES / GATE_SLOTS;
constexpr int TILES = (SIZE + UNITS - 1) / UNITS, PITCH = (SIZE + 7) / 8 * 8;
constexpr u16 ABSENT = 0xFFFF;
constexpr u32 MOST_POLLS = 1 << 26;  // tens of seconds; only damaged memory could take that long
enum { TICKETS, MODE, FILLED, ENDED };  // the counters
enum { UNDECIDED, RESIDENT, QUEUED };

DEVICE int acquire(const int* from) {
  int x;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}
DEVICE void send(u16* to, u16 x) { asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" :: "l"(to), "h"(x) : "memory"); }
DEVICE void receive(u32 (&x)[4], const u16* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(from) : "memory");
}
DEVICE u32 larger_halves(u32 a, u32 b) { asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }

// Each operand's words are any two pairs of neighbours along k, as long as both sides agree.
DEVICE void mma(float (&sums)[4], const u32* upper, const u32* lower, const u32* right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(right[0]), "r"(right[1]));
}

// No block goes on before the mode is set, so the holder of the last first ticket knows that all are running.
DEVICE int agree_on_mode(int* counters, int ticket) {
  int wanted = RESIDENT;
  if (ticket != gridDim.x - 1) {
    const i64 start = clock64();
    do {
      if (const int mode = acquire(counters + MODE)) return mode;
    } while (clock64() - start < PATIENCE);
    wanted = QUEUED;
  }
  const int mode = atomicCAS(counters + MODE, UNDECIDED, wanted);
  return mode ? mode : wanted;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
$signature
{
  extern __shared__ __align__(16) float partial_sums[];  // [2][WARPS][ROWS][LANES + 4]
  __shared__ int drawn, mode;
  launch_dependents();
  $sizes
  wait_for_earlier_kernels();
  $after_wait
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int at_once = gridDim.x, slot = DIRECTIONS * batch * PITCH;
  float* const kept = (float*)workspace;  // [STATES][slot], between the tasks of a queue
  u16* const history = (u16*)(kept + STATES * slot);  // [steps + 1][DIRECTIONS][batch][PITCH]
  if (threadIdx.x == 0) drawn = atomicAdd(counters + TICKETS, 1), mode = agree_on_mode(counters, drawn);
  __syncthreads();
  const bool resident = mode == RESIDENT;
  bool filled = false;

  for (int ticket = drawn; ticket < (steps + 1) * at_once; ticket = drawn) {
    const int first_step = ticket / at_once, last_step = resident ? steps : first_step, task = ticket % at_once;
    const int first_unit = task % TILES * UNITS, direction = task / TILES % DIRECTIONS, first_row = task / TILES / DIRECTIONS * ROWS;
    const int own_unit = threadIdx.x % UNITS, own_row = threadIdx.x / UNITS, unit = first_unit + own_unit, row = first_row + own_row;
    const bool sends = own_row < ROWS && row < batch && unit < PITCH, computes = sends && unit < SIZE;
    const int place = (direction * batch + row) * PITCH + unit;
    const bool backwards = DIRECTIONS == 2 ? direction : REVERSED;

    u32 weights[LANE_BLOCKS][2][CHUNKS][4];
    UNROLL for (int i = 0; i < 2 * LANE_BLOCKS; i++) UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int gate = (8 * i + group) % GATE_SLOTS, lane_unit = first_unit + (8 * i + group) / GATE_SLOTS;
      const int vector = 4 * (warp * CHUNKS + chunk) + quad;
      float values[8] = {};
      if (gate < GATES && lane_unit < SIZE && 8 * vector < SIZE) {
        $weights
      }
      UNROLL for (int e = 0; e < 4; e++) weights[i / 2][i % 2][chunk][e] = Operand::pack(values[2 * e], values[2 * e + 1]);
    }

    float states[STATES] = {}, constants[CONSTANTS] = {};
    i64 length = 0;
    if (computes) {
      $constants
    }
    for (int step = first_step; step <= last_step; step++) {
      const int time = backwards ? steps - step : step - 1;
      float result = 0;
      if (step == 0) {
        if (computes) {
          $initial
        }
        if (sends) for (int later = 1; later <= steps; later++) history[later * slot + place] = ABSENT;
      } else {
        float given[GATES] = {};
        if (computes) {
          $given
        }
        if (sends && step + 2 <= steps) asm volatile("prefetch.global.L2 [%0];" :: "l"(history + (step + 2) * slot + place));
        if (!filled) {
          if (threadIdx.x == 0) while (acquire(counters + FILLED) < at_once) {}
          __syncthreads(), filled = true;
        }

        const int first_k = 32 * CHUNKS * warp + 8 * quad;
        const u16* const before = history + (step - 1) * slot + (direction * batch + first_row + group) * PITCH + first_k;
        u32 received[ROW_BLOCKS][CHUNKS][4] = {}, largest, polls = 0;
        do {
          if (++polls == MOST_POLLS) __trap();
          UNROLL for (int j = 0; j < ROW_BLOCKS; j++) UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (first_row + 8 * j + group < batch && first_k + 32 * chunk < PITCH) receive(received[j][chunk], before + 8 * j * PITCH + 32 * chunk);
          }
          largest = 0;
          UNROLL for (int j = 0; j < ROW_BLOCKS; j++) UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const u32* const x = received[j][chunk];
            largest = larger_halves(largest, larger_halves(larger_halves(x[0], x[1]), larger_halves(x[2], x[3])));
          }
        } while (__any_sync(~0u, u16(largest) == ABSENT || largest >> 16 == ABSENT));

        float sums[LANE_BLOCKS][ROW_BLOCKS][4] = {};
        UNROLL for (int k = 0; k < 2 * CHUNKS; k++) UNROLL for (int i = 0; i < LANE_BLOCKS; i++) UNROLL for (int j = 0; j < ROW_BLOCKS; j++) {
          mma(sums[i][j], weights[i][0][k / 2] + k % 2 * 2, weights[i][1][k / 2] + k % 2 * 2, received[j][k / 2] + k % 2 * 2);
        }
        // Two buffers take turns, so that one barrier is enough.
        float* const parts = partial_sums + step % 2 * WARPS * ROWS * (LANES + 4);
        UNROLL for (int i = 0; i < LANE_BLOCKS; i++) UNROLL for (int j = 0; j < ROW_BLOCKS; j++) UNROLL for (int e = 0; e < 4; e++) {
          parts[(warp * ROWS + 8 * j + 2 * quad + e % 2) * (LANES + 4) + 16 * i + 8 * (e / 2) + group] = sums[i][j][e];
        }
        __syncthreads();

        if (computes) {
          if (!resident) {
            __threadfence();
            UNROLL for (int i = 0; i < STATES; i++) states[i] = __ldcg(kept + i * slot + place);
          }
          float products[GATE_SLOTS] = {};
          UNROLL for (int other = 0; other < WARPS; other++) {
            const auto part = load_vector<GATE_SLOTS>(parts + (other * ROWS + own_row) * (LANES + 4) + GATE_SLOTS * own_unit, true);
            UNROLL for (int i = 0; i < GATE_SLOTS; i++) products[i] += part[i];
          }
          $cell
        }
      }

      if (computes && !resident) {
        UNROLL for (int i = 0; i < STATES; i++) __stcg(kept + i * slot + place, states[i]);
        __threadfence();
      }
      if (sends) send(history + step * slot + place, min(u32(Operand(states[0]).bits), ABSENT - 1u));  // that is a NaN too
      if (computes) {
        $watch
        if (step > 0) {
          $result
        }
        if (step == steps) {
          $finals
        }
      }
      if (step == 0) {
        __threadfence(), __syncthreads();
        if (threadIdx.x == 0) __threadfence(), atomicAdd(counters + FILLED, 1);
      }
    }
    if (resident) break;
    __syncthreads();
    if (threadIdx.x == 0) drawn = atomicAdd(counters + TICKETS, 1);
    __syncthreads();
  }

  if (threadIdx.x == 0) {
    __threadfence();
    if (atomicAdd(counters + ENDED, 1) == at_once - 1) {
      __threadfence();
      UNROLL for (int i = TICKETS; i <= ENDED; i++) counters[i] = 0;
    }
  }
}
