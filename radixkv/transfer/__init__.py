"""Moves bytes: page copies, device streams, disk I/O and checksums."""
