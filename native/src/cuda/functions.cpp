#include "cuda/functions.h"

#define GLASSRT_EMBED(name)                                                   \
  asm(".pushsection .rodata\n.hidden glassrt_" #name "\nglassrt_" #name       \
      ":\n"                                                                   \
      ".incbin \"" GLASSRT_PTX_DIR "/" #name ".ptx\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char glassrt_##name[]

GLASSRT_EMBED(set_condition);
GLASSRT_EMBED(strided_copy);

namespace glassrt {
namespace {

constexpr int kStaticSharedBytes = 1, kMostDynamicSharedBytes = 8;  // attributes of a function
constexpr int kDefaultSharedBytes = 48 << 10;                       // for both kinds together
constexpr int kPromoteTo128Bytes = 2;
constexpr size_t kMostTmaAxes = 5;
constexpr int kCopyThreads = 256, kCopyAxes = 16;

// The driver has the innermost axis first.
template <class T>
std::array<T, kMostTmaAxes> innermost_first(const Shape& items, int64_t factor = 1) {
  expect(items.size() <= kMostTmaAxes, "a tensor map has too many axes");
  std::array<T, kMostTmaAxes> reversed = {};
  for (size_t i = 0; i < items.size(); i++)
    reversed[i] = times(items[items.size() - 1 - i], factor);
  return reversed;
}

}  // namespace

Module::Module(const Gpu& gpu, const char* image, const std::string& entry) {
  Handle module = nullptr;
  check(cu.ModuleLoadData(&module, image), "loading the kernel ", entry);
  held_ = Held(gpu, [module] { cu.ModuleUnload(module); });
  check(cu.ModuleGetFunction(&function, module, entry.c_str()), "loading the kernel ", entry);
}

void Module::prefer_shared_memory() const {
  constexpr int kCarveoutPercent = 9;  // an attribute too
  check(cu.FuncSetAttribute(function, kCarveoutPercent, 100), "asking for a carveout");
}

// Contexts share the function, so its limit only ever rises.
void Module::allow_shared_memory(int64_t bytes) const {
  static std::mutex lock;
  const std::lock_guard held(lock);
  if (bytes <= allowed_bytes_) return;
  int fixed = 0;
  check(cu.FuncGetAttribute(&fixed, kStaticSharedBytes, function), "asking about a kernel");
  if (bytes > kDefaultSharedBytes - fixed) {
    const int asked = static_cast<int>(std::min<int64_t>(bytes, INT32_MAX));
    check(cu.FuncSetAttribute(function, kMostDynamicSharedBytes, asked), "asking for ", bytes,
          " shared bytes");
  }
  allowed_bytes_ = bytes;
}

std::vector<void*> KernelCall::pointers() const {
  std::vector<void*> found;
  found.reserve(words.size());
  for (const uint64_t& word : words) found.push_back(const_cast<uint64_t*>(&word));
  for (const auto& [position, map] : tensor_maps) {
    found[position] = const_cast<EncodedTensorMap*>(&map);
  }
  return found;
}

EncodedTensorMap encode_tensor_map(const Placed& view, const TmaTile& tile) {
  const unsigned rank = view.shape.size();
  expect(rank > 0 && (!tile.is_im2col || tile.box.size() == 2), "a tensor map is invalid");
  // Only the size of an element matters to a copy. These are UINT8, UINT16, UINT32 and UINT64.
  const int kind = tile.item_bytes / 2;
  const auto sizes = innermost_first<uint64_t>(view.shape);
  const Shape outer(view.strides.begin(), view.strides.end() - 1);
  const auto strides = innermost_first<uint64_t>(outer, tile.item_bytes);
  const auto box = innermost_first<unsigned>(tile.box);
  Shape walk(tile.is_im2col ? 2 : rank, 1);
  walk.insert(walk.begin() + 1, tile.strides.begin(), tile.strides.end());
  const auto steps = innermost_first<unsigned>(walk);

  EncodedTensorMap map = {};
  const auto lower = innermost_first<int>(tile.lower), upper = innermost_first<int>(tile.upper);
  check(tile.is_im2col
            ? cu.TensorMapEncodeIm2col(&map, kind, rank, view.address, sizes.data(), strides.data(),
                                       lower.data(), upper.data(), box[0], box[1], steps.data(), 0,
                                       tile.swizzle, kPromoteTo128Bytes, 0)
            : cu.TensorMapEncodeTiled(&map, kind, rank, view.address, sizes.data(), strides.data(),
                                      box.data(), steps.data(), 0, tile.swizzle, kPromoteTo128Bytes,
                                      0),
        "encoding a tensor map for TMA");
  return map;
}

Module load_set_condition(const Gpu& gpu) { return {gpu, glassrt_set_condition, "set_condition"}; }
Module load_strided_copy(const Gpu& gpu) { return {gpu, glassrt_strided_copy, "strided_copy"}; }

std::optional<KernelCall> corner_copy(const Module& strided_copy, Address target,
                                      const Shape& target_shape, Address source,
                                      const Shape& source_shape, int item_bytes) {
  const Shape to = dense_strides(target_shape, item_bytes);
  const Shape from = dense_strides(source_shape, item_bytes);
  KernelCall call;
  call.words = {target, source, 1, static_cast<uint64_t>(item_bytes), to.size()};
  // The table of axes is the last argument, so its words simply follow.
  for (size_t axis = to.size(); axis-- > 0;) {
    const int64_t size = std::min(target_shape[axis], source_shape[axis]);
    call.words[2] *= size;
    for (const int64_t word : {size, to[axis], from[axis]}) call.words.push_back(word);
  }
  call.words.resize(5 + 3 * kCopyAxes);
  call.function = strided_copy.function;
  call.grid[0] = (call.words[2] + kCopyThreads - 1) / kCopyThreads;
  call.block[0] = kCopyThreads;
  return call.grid[0] > 0 ? std::optional(call) : std::nullopt;
}

}  // namespace glassrt
