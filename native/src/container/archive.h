// The zip that an engine is. No stated size is trusted.
#pragma once

#include <map>
#include <memory>

#include "support/numbers.h"

namespace glassrt {

// A range of a file or of memory. A file is never mapped, since one that is cut short gives SIGBUS.
class Bytes {
 public:
  Bytes() = default;
  Bytes(const void* data, size_t size);  // which stays the caller's
  static Bytes of_file(const char* path);

  int64_t size() const { return size_; }
  Bytes part(int64_t offset, int64_t size) const;
  void copy_to(void* target) const;
  std::string copy() const;
  bool has_changed() const;  // since its file was opened

 private:
  struct File;
  std::shared_ptr<const File> file_;
  const char* data_ = nullptr;
  int64_t offset_ = 0, size_ = 0;
};

class Archive {
 public:
  // Compares the CRC-32 of every member.
  explicit Archive(const Bytes& whole);
  const Bytes& operator[](const std::string& name) const;

 private:
  std::map<std::string, Bytes> members_;
};

uint64_t little_endian(std::string_view bytes, size_t offset, size_t width);

}  // namespace glassrt
