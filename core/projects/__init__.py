"""Project directories: finding the one that belongs to a dataset, and migrating an older one."""
