"""The prefix tree and its eviction order. No I/O, no tensors."""
