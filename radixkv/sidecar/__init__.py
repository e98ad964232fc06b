"""The store as a process of its own, and the client that engines reach it with."""
