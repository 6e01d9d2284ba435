"""Questions that lie over a screen and give back a typed answer."""
