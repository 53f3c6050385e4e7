"""Pure tensor functions: advantages, losses, KL, schedules. Private."""
