"""The proposal network: RTNH's sparse backbone, which finds 64 likely centres in one sweep."""
