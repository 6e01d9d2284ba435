"""The terminal app. Its process never imports torch: that is for the workers of `mqtui.jobs`."""
