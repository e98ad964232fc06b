"""Engines that use the store."""
