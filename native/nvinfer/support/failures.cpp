#include "nvinfer/support/failures.h"

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <vector>

#include "NvInferPlugin.h"

namespace glassrt::nvinfer {
namespace {

class SharedLogger : public nvinfer1::ILogger {
 public:
  void log(Severity severity, char const* message) override {
    std::lock_guard const lock(mutex);
    if (!users.empty()) {
      users.back()->logger.log(severity, message);
    } else if (severity <= Severity::kWARNING) {
      std::fprintf(stderr, "glassrt: %s\n", message);
    }
  }

  std::recursive_mutex mutex;
  std::vector<LoggerInUse const*> users;
};

// It is never destroyed, because clients' static objects may end after the library's.
SharedLogger& shared() {
  static auto* const logger = new SharedLogger;
  return *logger;
}

}  // namespace

void fail(std::string const& cause) { throw std::runtime_error(cause); }

std::string quoted(char const* name) {
  return name != nullptr ? '"' + std::string(name) + '"' : "with a null name";
}

LoggerInUse::LoggerInUse(nvinfer1::ILogger& logger) : logger(logger) {
  std::lock_guard const lock(shared().mutex);
  shared().users.push_back(this);
}

LoggerInUse::~LoggerInUse() {
  std::lock_guard const lock(shared().mutex);
  shared().users.erase(std::find(shared().users.begin(), shared().users.end(), this));
}

}  // namespace glassrt::nvinfer

nvinfer1::ILogger* glassrt_tensorrt_logger() noexcept { return &glassrt::nvinfer::shared(); }

bool initLibNvInferPlugins(void* /*logger*/, char const* /*pluginNamespace*/) { return true; }
