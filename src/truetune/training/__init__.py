"""One sampler interface and one loop, for ordinary and private runs."""
