"""Vector kernels generated through LLVM for the processor at hand."""
