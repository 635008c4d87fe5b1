// A tile's means and spreads by column, for the norm that follows a convolution.

// Adds over the 8 threads that hold the same 8 columns. Each gets the sum of column lane / 4.
DEVICE float sum_over_rows(float (&x)[8], int lane) {
  UNROLL for (int span = 4; span > 0; span /= 2) {
    const bool upper = lane & 4 * span;
    UNROLL for (int i = 0; i < span; i++)
      x[i] = (upper ? x[i + span] : x[i]) + __shfl_xor_sync(~0u, upper ? x[i] : x[i + span], 4 * span);
  }
  return x[0];
}

// Of a warp's rows in a chunk of 32 columns. Squares are taken about the mean, so an offset costs no digits.
template <int rows> DEVICE void note_moments(float2* notes, const float (&values)[rows][8], int lane) {
  float sums[8] = {}, squares[8] = {};
  UNROLL for (int i = 0; i < 8 * rows; i++) sums[i % 8] += values[i / 8][i % 8];
  const float mean = sum_over_rows(sums, lane) / (8 * rows);
  UNROLL for (int e = 0; e < 8; e++) {
    const float center = __shfl_sync(~0u, mean, 4 * e + lane % 4);
    UNROLL for (int row = 0; row < rows; row++) squares[e] += (values[row][e] - center) * (values[row][e] - center);
  }
  notes[lane % 4 * 8 + lane / 4] = {mean, sum_over_rows(squares, lane)};
}

// The sum and the sum of squares of one column, from the notes of the warps that share a tile.
template <int warps, int rows, int columns> DEVICE double2 total_moments(const float2* notes) {
  double2 total = {};
  UNROLL for (int warp = 0; warp < warps; warp++) {
    const double mean = notes[warp * columns].x;
    total.x += rows * mean, total.y += notes[warp * columns].y + rows * mean * mean;
  }
  return total;
}

template <int warps> DEVICE void sync_tile(int team) { asm volatile("bar.sync %0, %1;" :: "r"(4 + team), "n"(32 * warps) : "memory"); }
