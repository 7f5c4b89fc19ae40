"""Writers of the nuScenes layout."""
