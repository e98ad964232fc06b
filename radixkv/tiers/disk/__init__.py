"""The disk tier: its folder, its records and its payloads. docs/formats.md describes them."""
