"""`ggbench model`: llama.cpp runs a stand-in, which is a real header with made-up weights."""
