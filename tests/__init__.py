"""A regular package, so that no `tests` installed beside an engine can shadow it."""
