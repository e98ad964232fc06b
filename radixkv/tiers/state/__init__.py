"""The store's state machine. It decides what moves where, emits moves and takes completions.

It does no I/O, reads no clock and takes no lock, so a test or a trace can drive it step by step.
"""
