// The commands that errors give for what only Python can do. They hold no text from a file.
#pragma once

namespace glassrt::advice {

constexpr const char* kRebuild =
    "Save it again on this machine, which rebuilds it if need be: "
    "python -c \"import glassrt; glassrt.load('old.engine').save('new.engine')\"";
constexpr const char* kBuildForShapes =
    "glassrt build MODEL.onnx -o ENGINE --shape NAME=SHAPE, with the exact shapes";
constexpr const char* kRunInPython = "glassrt run ENGINE --input NAME=FILE.npy";

}  // namespace glassrt::advice
