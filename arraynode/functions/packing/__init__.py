"""The caller's side of sending a function: its pickle, the user's modules, and large buffers."""
