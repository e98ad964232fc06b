"""The host and disk tiers, and the store that coordinates them."""
