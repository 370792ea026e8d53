"""KV caches kept between requests, in memory and on disk."""
