// Normalizes the rows of a short matmul on their way from shared memory to the tensor cores.
// The four blocks of a cluster have the same rows. Each finds the statistics of a quarter, with 8 lanes to a row.

template <class T> DEVICE float2 widened(u32 pair) { return {float(bit_cast<T>(u16(pair))), float(bit_cast<T>(u16(pair >> 16)))}; }
DEVICE float sum_over_8_lanes(float x) {
  UNROLL for (int distance = 1; distance < 8; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}
DEVICE void load_matrices(u32 (&a)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address) : "memory");
}

template <class T, int length, bool centers> struct RowNorm {
  static constexpr int LENGTH = length, STEPS = (length + 63) / 64;
  float4* columns;  // in shared memory, for each two: their gains, then their biases. Zeros follow the last
  Vector<T, 8> part[STEPS];  // of the row whose statistics this thread helps to find

  DEVICE void set_column(int k, float gain, float bias) const {
    float* pair = (float*)(columns + k / 2) + k % 2;
    pair[0] = gain, pair[2] = bias;
  }
  DEVICE static bool exists(int step, int lane) { return 64 * step + 64 <= length || 64 * step + lane % 8 * 8 < length; }
  DEVICE void load(const T* row, bool inside, int lane) {
    UNROLL for (int i = 0; i < STEPS; i++) part[i] = load_vector<8>(row + 64 * i + lane % 8 * 8, inside && exists(i, lane));
  }
  // The mean, and the inverse of the deviation.
  DEVICE float2 statistics(float epsilon, int lane) const {
    float sums[4] = {}, squares[4] = {};
    if (centers) UNROLL for (int i = 0; i < 8 * STEPS; i++) sums[i % 4] += float(part[i / 8][i % 8]);
    const float mean = centers ? sum_over_8_lanes(sums[0] + sums[1] + (sums[2] + sums[3])) * (1.0f / length) : 0;
    UNROLL for (int i = 0; i < 8 * STEPS; i++) {
      const float centered = exists(i / 8, lane) ? float(part[i / 8][i % 8]) - mean : 0;
      squares[i % 4] += centered * centered;
    }
    return {mean, rsqrtf(sum_over_8_lanes(squares[0] + squares[1] + (squares[2] + squares[3])) * (1.0f / length) + epsilon)};
  }
  DEVICE static u32 normalized(u32 pair, float2 row, float4 column) {
    const float2 x = widened<T>(pair);
    const float shift = -row.x * row.y;
    return T::pack(fmaf(fmaf(x.x, row.y, shift), column.x, column.z), fmaf(fmaf(x.y, row.y, shift), column.y, column.w));
  }
  // The clusters along a row share the work of storing it.
  DEVICE void store(T* row, bool inside, float2 statistics, int cluster, int clusters, int lane) const {
    UNROLL for (int i = 0; i < STEPS; i++) if (i % clusters == cluster && inside && exists(i, lane)) {
      Vector<T, 8> vector;
      UNROLL for (int j = 0; j < 4; j++) vector.words[j] = normalized(part[i].words[j], statistics, columns[32 * i + lane % 8 * 4 + j]);
      *(Vector<T, 8>*)(row + 64 * i + lane % 8 * 8) = vector;
    }
  }
  // A warp's 16 rows of one step, as wgmma takes them from registers.
  struct Operand { u32 words[4][4]; float4 columns[8]; };
  DEVICE Operand fetch(u32 rows, int step, int lane) const {
    Operand raw;
    UNROLL for (int i = 0; i < 4; i++) load_matrices(raw.words[i], rows + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16);
    UNROLL for (int i = 0; i < 8; i++) raw.columns[i] = columns[32 * step + 4 * i + lane % 4];
    return raw;
  }
  DEVICE static void finish(u32 (&a)[4][4], const Operand& raw, const float2 (&statistics)[2]) {
    UNROLL for (int i = 0; i < 16; i++) a[i / 4][i % 4] = normalized(raw.words[i / 4][i % 4], statistics[i % 2], raw.columns[i / 2]);
    UNROLL for (int i = 0; i < 16; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));  // before wgmma's fence
  }
};
