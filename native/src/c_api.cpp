// The C interface.
#include "glassrt/glassrt.h"

const char* glassrt_version() { return GLASSRT_VERSION; }
