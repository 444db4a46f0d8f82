"""What runs a graph: our own kernels and the peers. Nothing here is public."""
