#include "container/tensor_files.h"

#include <algorithm>

namespace glassrt {
namespace {

constexpr uint64_t kLongestHeader = 100'000'000;  // the format's limit

DType safetensors_type(const std::string& name) {
  if (name == "BOOL") return dtype_named("bool");
  const char* kind = name.starts_with('F') ? "float" : name.starts_with('I') ? "int" : "uint";
  expect(name.find_first_of("FIU") == 0, "invalid shape or type for a tensor");
  return dtype_named(kind + name.substr(1));
}

std::map<std::string, StoredArray> arrays_of(const Bytes& file) {
  const uint64_t length = little_endian(file.part(0, 8).copy(), 0, 8);
  expect(length <= std::min<uint64_t>(file.size() - 8, kLongestHeader),
         "safetensors header too large");
  const int64_t start = 8 + static_cast<int64_t>(length);
  const Json header = Json::parse(file.part(8, start - 8).copy());
  std::vector<std::pair<Shape, size_t>> in_order;
  for (const Json& entry : header.values()) {
    in_order.emplace_back(sizes_in(entry["data_offsets"]), in_order.size());
  }
  std::sort(in_order.begin(), in_order.end());

  std::map<std::string, StoredArray> arrays;
  int64_t end = 0;
  for (const auto& [span, number] : in_order) {
    const std::string& key = header.keys()[number];
    const Json& entry = header.values()[number];
    expect(span.size() == 2 && span[0] == end && end <= span[1] && span[1] <= file.size() - start,
           "invalid offset for tensor ", key);
    StoredArray array{safetensors_type(entry["dtype"].string()), sizes_in(entry["shape"]),
                      file.part(start + end, span[1] - end)};
    expect(times(product(array.shape), array.dtype->bytes()) == array.bytes.size(),
           "invalid shape or type for tensor ", key);
    arrays[key] = std::move(array);
    end = span[1];
  }
  expect(start + end == file.size(), "its tensors do not fill their file");
  return arrays;
}

}  // namespace

Shape sizes_in(const Json& list) {
  Shape sizes;
  for (const Json& size : list.list()) {
    sizes.push_back(size.integer());
    expect(sizes.back() >= 0, "an array has the size ", sizes.back());
  }
  return sizes;
}

std::vector<StoredArray> read_arrays(const Archive& archive, const Json& table) {
  std::map<std::string, std::map<std::string, StoredArray>> shards;
  std::vector<StoredArray> arrays;
  for (const Json& row : table.list()) {
    const std::string &member = row.at(0).string(), &key = row.at(1).string();
    if (!shards.contains(member)) shards[member] = arrays_of(archive[member]);
    auto found = shards[member].extract(key);
    expect(!found.empty(), "array ", key, " of ", member, " is missing, or is listed twice");
    StoredArray& array = arrays.emplace_back(std::move(found.mapped()));
    const DType dtype = dtype_named(row.at(2).string());
    expect(dtype->bytes() == array.dtype->bytes(), "array ", key, " of ", member, " is ",
           array.dtype->name, ", not ", dtype->name);
    array.dtype = dtype;
  }
  return arrays;
}

}  // namespace glassrt
