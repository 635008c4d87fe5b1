// Reads engines from its input, each after its length in 8 bytes. It loads each, runs it twice at
// its tuned shapes, and prints a line with the first status other than 0, and the message.
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "glassrt/glassrt.h"

constexpr int64_t kMostBytes = 1 << 20;

static GlassRTStatus run(GlassRTEngine* engine, GlassRTContext* context) {
  std::vector<std::string> data(glassrt_engine_tensor_count(engine));
  std::vector<const void*> inputs;
  int64_t bytes = 0;
  int tensor = 0;
  for (; tensor < std::ssize(data) && glassrt_engine_tensor(engine, tensor)->is_input; tensor++) {
    const GlassRTShape* shape = &glassrt_engine_tensor(engine, tensor)->opt;
    if (const auto status = glassrt_context_set_shape(context, tensor, shape)) return status;
    if (const auto status = glassrt_context_bytes(context, tensor, &bytes)) return status;
    if (bytes > kMostBytes) return GLASSRT_OK;
    inputs.push_back(data[tensor].assign(bytes, '\0').data());
  }
  for (int time = 0; time < 2; time++) {
    if (const auto status = glassrt_context_run(context, inputs.data())) return status;
  }
  for (std::string room(kMostBytes, '\0'); tensor < std::ssize(data); tensor++) {
    if (const auto status = glassrt_context_read(context, tensor, room.data(), kMostBytes)) {
      return status;
    }
  }
  return GLASSRT_OK;
}

int main() {
  for (size_t length = 0; std::fread(&length, sizeof length, 1, stdin) == 1;) {
    std::vector<char> file(length);
    if (length > 0 && std::fread(file.data(), length, 1, stdin) != 1) return 1;
    GlassRTEngine* engine = nullptr;
    GlassRTContext* context = nullptr;
    GlassRTStatus status = glassrt_engine_from_memory(file.data(), length, nullptr, &engine);
    file = {};
    if (status == GLASSRT_OK) status = glassrt_context_create(engine, 0, &context);
    if (status == GLASSRT_OK) status = run(engine, context);
    std::string message = status == GLASSRT_OK ? "" : glassrt_last_error();
    std::replace(message.begin(), message.end(), '\n', ' ');
    std::printf("%d %s\n", status, message.c_str());
    std::fflush(stdout);
    glassrt_engine_destroy(engine);
    glassrt_context_destroy(context);
  }
}
