"""Instance masks: their cache, their links across images, and the object motion that they imply."""
