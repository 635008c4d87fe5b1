// Dims of a fixed rank.
#ifndef GLASSRT_NV_INFER_LEGACY_DIMS_H
#define GLASSRT_NV_INFER_LEGACY_DIMS_H

#include "NvInferRuntimeBase.h"

namespace nvinfer1 {
inline namespace GLASSRT_RELEASE_NAMESPACE {

class Dims2 : public Dims {
  using Size = glassrt_detail::Size;

 public:
  Dims2() : Dims2(0, 0) {}
  Dims2(Size d0, Size d1) : Dims(Dims{2, {d0, d1}}) {}
};

class DimsHW : public Dims2 {
  using Size = glassrt_detail::Size;

 public:
  DimsHW() = default;
  DimsHW(Size height, Size width) : Dims2(height, width) {}
  Size& h() { return d[0]; }
  Size h() const { return d[0]; }
  Size& w() { return d[1]; }
  Size w() const { return d[1]; }
};

class Dims3 : public Dims {
  using Size = glassrt_detail::Size;

 public:
  Dims3() : Dims3(0, 0, 0) {}
  Dims3(Size d0, Size d1, Size d2) : Dims(Dims{3, {d0, d1, d2}}) {}
};

class Dims4 : public Dims {
  using Size = glassrt_detail::Size;

 public:
  Dims4() : Dims4(0, 0, 0, 0) {}
  Dims4(Size d0, Size d1, Size d2, Size d3) : Dims(Dims{4, {d0, d1, d2, d3}}) {}
};

}  // namespace GLASSRT_RELEASE_NAMESPACE
}  // namespace nvinfer1

#endif
