"""nuScenes, as downloaded."""
