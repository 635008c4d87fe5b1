// Multi-scale deformable attention, as a shared library that describes itself.
//
//   nvcc -O2 -lineinfo -arch=native -shared -Xcompiler -fPIC -I"$(glassrt plugin include-dir)"
//        deformable_attention.cu -o libdeformable_attention.so
//
// With no CUDA toolkit, `g++ -O2 -x c++ -shared -fPIC` makes a library for the cpu target.

#include <glassrt_plugin.h>
#include <math.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define EVERYWHERE __host__ __device__
#else
#define EVERYWHERE
#endif

const char* glassrt_plugin_describe(void) {
  return R"json({
    "abi": 1,
    "op_type": "MSDeformAttentionPlugin",
    "inputs": {
      "value": "N, S, M, D",
      "level_shapes": "L, 2",
      "level_starts": "L",
      "locations": "N, Q, M, L, P, 2",
      "weights": "N, Q, M, L, P"
    },
    "outputs": {"output": "N, Q, M * D"},
    "attributes": {"im2col_step": 64},
    "formats": ["fp32+int32+int32+fp32+fp32+fp32", "fp16+int32+int32+fp32+fp16+fp16"],
    "check_sizes": {"S": [5, 31, 250], "L": [1, 2, 4]}
  })json";
}

template <class T>
struct Problem {
  const T* value;
  const int32_t* level_shapes;
  const int32_t* level_starts;
  const float* locations;
  const T* weights;
  T* output;
  int64_t pixels, heads, channels, queries, levels, points, size;

  explicit Problem(const GlassRTCall* call) {
    const GlassRTTensor* in = call->inputs;
    value = (const T*)in[0].data;
    level_shapes = (const int32_t*)in[1].data;
    level_starts = (const int32_t*)in[2].data;
    locations = (const float*)in[3].data;
    weights = (const T*)in[4].data;
    output = (T*)call->outputs[0].data;
    pixels = in[0].shape[1], heads = in[0].shape[2], channels = in[0].shape[3];
    queries = in[3].shape[1], levels = in[3].shape[3], points = in[3].shape[4];
    size = glassrt_size(&call->outputs[0]);
  }

  // One element of the output: a weighted sum of bilinear samples, with zeros outside each level.
  EVERYWHERE void compute(int64_t at) const {
    int64_t row = at / channels, image = row / heads / queries;
    const T* first = value + (image * pixels * heads + row % heads) * channels + at % channels;
    float total = 0;
    for (int64_t point = row * levels * points; point < (row + 1) * levels * points; point++) {
      int64_t level = point / points % levels;
      int height = level_shapes[2 * level], width = level_shapes[2 * level + 1];
      float x = locations[2 * point] * width - 0.5f, y = locations[2 * point + 1] * height - 0.5f;
      for (int corner = 0; corner < 4; corner++) {
        float column = floorf(x) + corner % 2, line = floorf(y) + corner / 2;
        if (!(column >= 0 && column < width && line >= 0 && line < height)) continue;
        int64_t pixel = level_starts[level] + (int64_t)line * width + (int64_t)column;
        float sample = first[pixel * heads * channels];
        total += (float)weights[point] * (1 - fabsf(x - column)) * (1 - fabsf(y - line)) * sample;
      }
    }
    output[at] = total;
  }
};

#ifdef __CUDACC__
template <class T>
__global__ void attend(Problem<T> problem) {
  int64_t at = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
  if (at < problem.size) problem.compute(at);
}

int glassrt_plugin_enqueue(const GlassRTCall* call) {
  unsigned blocks = (unsigned)((glassrt_size(&call->outputs[0]) + 255) / 256);
  cudaStream_t stream = (cudaStream_t)call->stream;
  if (call->inputs[0].dtype == GLASSRT_FLOAT16)
    attend<<<blocks, 256, 0, stream>>>(Problem<__half>(call));
  else
    attend<<<blocks, 256, 0, stream>>>(Problem<float>(call));
  cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? 0 : glassrt_fail(call, cudaGetErrorString(status));
}
#else
int glassrt_plugin_enqueue(const GlassRTCall* call) {
  return glassrt_fail(call, "it was built without nvcc, and so has no GPU code");
}
#endif

int glassrt_plugin_compute(const GlassRTCall* call) {
  Problem<float> problem(call);
  for (int64_t at = 0; at < problem.size; at++) problem.compute(at);
  return 0;
}

// Levels that share out the pixels exactly, and locations in and just around them.
int glassrt_plugin_sample(const GlassRTCall* call) {
  int32_t *shapes = (int32_t*)call->inputs[1].data, *starts = (int32_t*)call->inputs[2].data;
  int64_t pixels = call->inputs[0].shape[1], levels = call->inputs[1].shape[0], used = 0;
  for (int64_t level = 0; level < levels; level++) {
    int64_t area = level + 1 < levels ? (pixels - used) / 2 : pixels - used, height = 1;
    for (int64_t side = 2; side * side <= area; side++)
      if (area % side == 0) height = side;
    shapes[2 * level] = (int32_t)height, shapes[2 * level + 1] = (int32_t)(area / height);
    starts[level] = (int32_t)used;
    used += area;
  }
  float* locations = (float*)call->inputs[3].data;
  for (int64_t at = 0, size = glassrt_size(&call->inputs[3]); at < size; at++)
    locations[at] = 0.5f + 0.35f * locations[at];
  return 0;
}
