"""Hand-scheduled kernels for sm_90, in CUDA C++. They compete with the Triton templates."""
