"""`glassrt exec`: trtexec's flags, log and exports, on top of `glassrt.trt`."""
