#include "cuda/memory.h"

#include "support/numbers.h"

namespace glassrt {

Allocation::Allocation(const Gpu& gpu, int64_t bytes) {
  check(cu.MemAlloc(&address, std::max(bytes, kAlignment)), "allocating ", bytes, " bytes");
  held_ = Held(gpu, [own = address] { cu.MemFree(own); });
}

// This memory belongs to no context, so it outlives one that is destroyed.
Arena::~Arena() {
  if (base_ == 0) return;
  const auto release = [this] {
    for (Address next = base_; const int64_t bytes : chunks_) {
      cu.MemUnmap(next, bytes);
      next += bytes;
    }
    cu.MemAddressFree(base_, span_);
  };
  if (gpu_.is_alive()) {
    const Held in_the_context(gpu_, std::ref(release));
  } else {
    release();
  }
}

Address Arena::reserve(int64_t bytes) {
  if (bytes > gpu_.memory_bytes) {
    fail(GLASSRT_ERROR_OUT_OF_MEMORY, "out of memory: these shapes need ", bytes,
         " bytes, and the GPU has ", gpu_.memory_bytes);
  }
  if (base_ == 0) {
    const DeviceMemoryKind kind{.device = gpu_.number};
    size_t granule = 0;
    check(cu.MemGetAllocationGranularity(&granule, &kind, 0), "asking for virtual memory");
    granule_ = narrow(granule);
    span_ = aligned(gpu_.memory_bytes, granule_);
    check(cu.MemAddressReserve(&base_, span_, 0, 0, 0), "reserving ", span_,
          " bytes of addresses, which `ulimit -v` has to allow");
  }
  if (bytes > mapped_) map(aligned(bytes, granule_) - mapped_);
  return base_;
}

void Arena::map(int64_t bytes) {
  const DeviceMemoryKind kind{.device = gpu_.number};
  const DeviceAccess access{.device = gpu_.number};
  const std::string doing = text("allocating ", bytes, " bytes for a context's tensors");
  const Address address = base_ + mapped_;
  uint64_t memory = 0;
  check(cu.MemCreate(&memory, bytes, &kind, 0), doing);
  int status = cu.MemMap(address, bytes, 0, memory, 0);
  cu.MemRelease(memory);  // the mapping keeps it
  check(status, doing);
  status = cu.MemSetAccess(address, bytes, &access, 1);
  if (status != 0) cu.MemUnmap(address, bytes);
  check(status, doing);
  chunks_.push_back(bytes);
  mapped_ += bytes;
}

}  // namespace glassrt
