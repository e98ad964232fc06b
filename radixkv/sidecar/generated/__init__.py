"""Written by `make stubs` from proto/sidecar.proto."""
