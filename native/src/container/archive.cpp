#include "container/archive.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "container/crc32.h"
#include "support/advice.h"
#include "support/threads.h"

namespace glassrt {

struct Bytes::File {
  explicit File(const char* path) : descriptor(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
  int descriptor;
  struct stat opened = {};
};

Bytes::Bytes(const void* data, size_t size)
    : data_(static_cast<const char*>(data)), size_(narrow(size)) {}

Bytes Bytes::of_file(const char* path) {
  const auto file = std::make_shared<File>(path);
  if (file->descriptor < 0 || fstat(file->descriptor, &file->opened) != 0) {
    fail(GLASSRT_ERROR_FILE, "cannot read ", path, ": ", std::generic_category().message(errno));
  }
  expect(S_ISREG(file->opened.st_mode), "cannot read ", path, ": it is not a regular file");
  Bytes bytes;
  bytes.file_ = file;
  bytes.size_ = file->opened.st_size;
  return bytes;
}

Bytes Bytes::part(int64_t offset, int64_t size) const {
  expect(offset >= 0 && size >= 0 && size <= size_ - offset, "it ends too early");
  Bytes found = *this;
  found.offset_ += offset;
  found.size_ = size;
  return found;
}

void Bytes::copy_to(void* target) const {
  if (!file_) {
    if (size_ > 0) std::memcpy(target, data_ + offset_, size_);
    return;
  }
  for (int64_t done = 0; done < size_;) {
    char* rest = static_cast<char*>(target) + done;
    const ssize_t count = pread(file_->descriptor, rest, size_ - done, offset_ + done);
    if (count < 0 && errno == EINTR) continue;
    expect(count > 0, count == 0 ? "it ends too early" : "reading it failed");
    done += count;
  }
}

std::string Bytes::copy() const {
  std::string result(size_, '\0');
  copy_to(result.data());
  return result;
}

bool Bytes::has_changed() const {
  struct stat now = {};
  if (!file_ || fstat(file_->descriptor, &now) != 0) return false;
  const struct stat& then = file_->opened;
  return now.st_size != then.st_size || now.st_mtim.tv_sec != then.st_mtim.tv_sec ||
         now.st_mtim.tv_nsec != then.st_mtim.tv_nsec;
}

uint64_t little_endian(std::string_view bytes, size_t offset, size_t width) {
  expect(offset + width <= bytes.size(), "it ends too early");
  uint64_t value = 0;
  std::memcpy(&value, bytes.data() + offset, width);
  return value;
}

namespace {

constexpr int64_t kEndBytes = 22, kEnd64Bytes = 56, kLocatorBytes = 20;
constexpr int64_t kEntryBytes = 46, kLocalHeaderBytes = 30;
constexpr int64_t kInZip64 = 0xFFFFFFFF, kDeflated = 8;
// Engines are written uncompressed. This leaves room for one that a tool has zipped again.
constexpr int64_t kMostInflation = 4, kInflationAllowance = 8 << 20;
constexpr int64_t kChecksumChunk = 1 << 20;

struct Member {
  std::string name;
  int64_t method, packed, size, header;
  uint64_t crc;
  Bytes bytes;
};

int64_t field(std::string_view bytes, size_t offset, size_t width) {
  return narrow(little_endian(bytes, offset, width));
}

void read_long_sizes(Member& member, std::string_view extra) {
  while (extra.size() >= 4) {
    const size_t length = field(extra, 2, 2);
    expect(4 + length <= extra.size(), "its zip has a corrupt extra field");
    if (field(extra, 0, 2) == 1) {
      size_t next = 0;
      for (int64_t* size : {&member.size, &member.packed, &member.header}) {
        if (*size == kInZip64) *size = field(extra.substr(4, length), 8 * next++, 8);
      }
    }
    extra.remove_prefix(4 + length);
  }
}

std::vector<Member> read_directory(const Bytes& whole) {
  const int64_t searched = std::min(whole.size(), 0xFFFF + kEndBytes + kLocatorBytes + kEnd64Bytes);
  const std::string tail = whole.part(whole.size() - searched, searched).copy();
  auto end = static_cast<int64_t>(tail.rfind("PK\5\6", searched - kEndBytes));
  expect(end >= 0 && end + kEndBytes <= searched, "its zip has no end");
  int64_t size = field(tail, end + 12, 4), offset = field(tail, end + 16, 4);
  const int64_t end64 = end - kLocatorBytes - kEnd64Bytes;
  if (end64 >= 0 && !tail.compare(end - kLocatorBytes, 4, "PK\6\7") &&
      !tail.compare(end64, 4, "PK\6\6")) {
    end = end64, size = field(tail, end + 40, 8), offset = field(tail, end + 48, 8);
  }
  const int64_t start = whole.size() - searched + end - size;
  const std::string directory = whole.part(start, size).copy();

  std::vector<Member> members;
  for (std::string_view rest = directory; !rest.empty();) {
    expect(rest.starts_with("PK\1\2"), "its zip has a bad directory");
    const size_t name = field(rest, 28, 2), extra = field(rest, 30, 2);
    const size_t length = kEntryBytes + name + extra + field(rest, 32, 2);
    expect(length <= rest.size(), "its zip has a bad directory");
    Member member{std::string(rest.substr(kEntryBytes, name)),
                  field(rest, 10, 2),
                  field(rest, 20, 4),
                  field(rest, 24, 4),
                  field(rest, 42, 4),
                  little_endian(rest, 16, 4),
                  {}};
    read_long_sizes(member, rest.substr(kEntryBytes + name, extra));
    member.header = plus(member.header, start - offset);  // something may come before the zip
    members.push_back(std::move(member));
    rest.remove_prefix(length);
  }
  return members;
}

void check_sizes(const std::vector<Member>& members, int64_t file_size) {
  Int claimed = 0;
  for (const Member& member : members) {
    expect(member.method == 0 || member.method == kDeflated, member.name,
           " is compressed, and not with deflate");
    expect(member.packed <= file_size, member.name, " claims to be larger than the whole file");
    claimed += member.size;
  }
  expect(claimed <= Int{kMostInflation} * file_size + kInflationAllowance, "its ", file_size,
         " bytes claim to unpack to ", claimed);
}

Bytes contents_of(const Member& member, const Bytes& whole) {
  const int64_t named = kLocalHeaderBytes + std::ssize(member.name);
  const std::string header = whole.part(member.header, named).copy();
  expect(header.starts_with("PK\3\4") && field(header, 26, 2) == std::ssize(member.name) &&
             header.ends_with(member.name),
         "the header of ", member.name, " is damaged");
  if (member.method == kDeflated) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON,
         "a tool has compressed this engine, and only Python unpacks it. ", advice::kRebuild);
  }
  const Bytes packed = whole.part(member.header + named + field(header, 28, 2), member.packed);
  return packed.part(0, member.size);
}

void check_checksums(const std::vector<Member>& members) {
  struct Chunk {
    size_t member;
    Bytes bytes;
    uint32_t crc;
  };
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < members.size(); i++) {
    for (int64_t done = 0; done < members[i].size; done += kChecksumChunk) {
      const int64_t size = std::min(kChecksumChunk, members[i].size - done);
      chunks.push_back({i, members[i].bytes.part(done, size), 0});
    }
  }
  in_threads(std::ssize(chunks), 8, [&](int64_t first, int64_t end) {
    std::string room;
    for (int64_t i = first; i < end; i++) {
      room.resize(chunks[i].bytes.size());
      chunks[i].bytes.copy_to(room.data());
      chunks[i].crc = crc32(room);
    }
  });
  std::vector<uint32_t> crcs(members.size());
  for (const Chunk& chunk : chunks) {
    crcs[chunk.member] = joined_crc32(crcs[chunk.member], chunk.crc, chunk.bytes.size());
  }
  for (size_t i = 0; i < members.size(); i++) {
    expect(crcs[i] == members[i].crc, "Bad CRC-32 for file '", members[i].name, "'");
  }
}

}  // namespace

Archive::Archive(const Bytes& whole) {
  std::vector<Member> members = read_directory(whole);
  check_sizes(members, whole.size());
  for (Member& member : members) member.bytes = contents_of(member, whole);
  check_checksums(members);
  for (const Member& member : members) members_[member.name] = member.bytes;
}

const Bytes& Archive::operator[](const std::string& name) const {
  const auto found = members_.find(name);
  expect(found != members_.end(), "it lacks '", name, "'");
  return found->second;
}

}  // namespace glassrt
