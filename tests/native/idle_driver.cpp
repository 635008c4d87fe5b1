// A CUDA driver for an sm_90 card that runs nothing. Its memory is the heap, where AddressSanitizer
// watches every copy. The test adds a function that succeeds for each of the others.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "cuda/driver.h"

using namespace glassrt;

constexpr size_t kMemory = 64 << 20;
constexpr int kOutOfMemory = 2;
static int anything;
static Handle body = &anything;

extern "C" {
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 75 ? 9 : 0, 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kMemory, 0; }
int cuMemGetInfo_v2(size_t* spare, size_t* all) { return *spare = *all = kMemory, 0; }
int cuMemGetAllocationGranularity(size_t* bytes, void*, int) { return *bytes = 4096, 0; }
int cuMemFree_v2(void* address) { return std::free(address != &anything ? address : nullptr), 0; }
int cuMemAddressFree(void* address, size_t bytes) { return munmap(address, bytes); }
int cuModuleGetFunction(Handle* function, Handle, const char*) { return *function = body, 0; }
int cuGraphInstantiateWithFlags(Handle* graph, Handle, uint64_t) { return *graph = body, 0; }

int cuMemAlloc_v2(void** address, size_t bytes) {
  if (bytes == 1) return *address = &anything, 0;  // the witness, which lasts as the context does
  return bytes > kMemory ? kOutOfMemory : (*address = std::calloc(bytes, 1), 0);
}

int cuMemAddressReserve(void** address, size_t bytes, size_t, Address, uint64_t) {
  return *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0;
}

int cuMemSetAccess(void* address, size_t bytes, void*, size_t) {
  return mprotect(address, bytes, PROT_READ | PROT_WRITE);
}

int cuMemcpyAsync(void* target, const void* source, size_t bytes, Handle) {
  return std::memmove(target, source, bytes), 0;
}

int cuMemsetD8Async(void* target, uint8_t value, size_t bytes, Handle) {
  return std::memset(target, value, bytes), 0;
}

int cuGraphAddNode_v2(Handle*, Handle, Handle*, void*, size_t, ConditionalNode* node) {
  return node->bodies = &body, 0;
}
}
