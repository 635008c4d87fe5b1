// The release of TensorRT that GlassRT's headers stand in for. See docs/cpp.md.
#ifndef GLASSRT_NV_INFER_VERSION_H
#define GLASSRT_NV_INFER_VERSION_H

#ifndef GLASSRT_TENSORRT_RELEASE
#define GLASSRT_TENSORRT_RELEASE 10
#endif

// Build scripts read the version out of this file. The indented lines are hidden from them, so
// that they find only one.
// clang-format off
#if GLASSRT_TENSORRT_RELEASE == 10
#define NV_TENSORRT_MAJOR 10
#define NV_TENSORRT_MINOR 16
#define NV_TENSORRT_PATCH 0
#define NV_TENSORRT_BUILD 0
#define NV_TENSORRT_VERSION 101600
#define GLASSRT_RELEASE_NAMESPACE release10
#define GLASSRT_RELEASE_MARK "glassrt_tensorrt_10"
#elif GLASSRT_TENSORRT_RELEASE == 8
#  define  NV_TENSORRT_MAJOR  8
#  define  NV_TENSORRT_MINOR  6
#  define  NV_TENSORRT_PATCH  1
#  define  NV_TENSORRT_BUILD  0
#  define  NV_TENSORRT_VERSION  8601
#  define  GLASSRT_RELEASE_NAMESPACE  release8
#  define  GLASSRT_RELEASE_MARK  "glassrt_tensorrt_8"
#else
#error "GLASSRT_TENSORRT_RELEASE must be 8 or 10"
#endif
// clang-format on

#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major) * 10000L + (minor) * 100L + (patch))

#endif
