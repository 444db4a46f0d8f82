"""The real ggml as a peer, driven through ctypes."""
