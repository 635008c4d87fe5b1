/* The calls that Polygraphy makes, on host memory, which is what the cpu target's pointers are. */
#include <stdlib.h>
#include <string.h>

int cudaMalloc(void **address, size_t nbytes) { return !(*address = malloc(nbytes + 1)); }
int cudaFree(void *address) { free(address); return 0; }
int cudaMemcpy(void *to, const void *from, size_t nbytes, int kind) { memmove(to, from, nbytes); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t nbytes, int kind, void *stream) { return cudaMemcpy(to, from, nbytes, kind); }
int cudaStreamCreate(void **stream) { return cudaMalloc(stream, 0); }
int cudaStreamDestroy(void *stream) { return cudaFree(stream); }
int cudaStreamSynchronize(void *stream) { return 0; }
