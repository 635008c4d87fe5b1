// Inside the library a failure is an exception. At its edge, it becomes a line in the log.
#pragma once

#include <stdexcept>
#include <string>

#include "NvInferRuntimeBase.h"

namespace glassrt::nvinfer {

using Severity = nvinfer1::ILogger::Severity;

[[noreturn]] void fail(std::string const& cause);
std::string quoted(char const* name);

// While one lives, its logger is the one for plugins and the registry.
class LoggerInUse {
 public:
  explicit LoggerInUse(nvinfer1::ILogger& logger);
  ~LoggerInUse();
  LoggerInUse(LoggerInUse const&) = delete;
  LoggerInUse& operator=(LoggerInUse const&) = delete;
  nvinfer1::ILogger& logger;
};

// What the action gives, or else `otherwise`.
template <typename Result, typename Action>
Result logged(nvinfer1::ILogger& logger, Result otherwise, Action const& action) noexcept {
  try {
    return action();
  } catch (std::exception const& error) {
    logger.log(Severity::kERROR, error.what());
  }
  return otherwise;
}

}  // namespace glassrt::nvinfer
