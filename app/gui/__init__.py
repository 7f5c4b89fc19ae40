"""The GUI. Views and panels subscribe to one state object, never to each other."""
