"""Code that the Redis and fsspec backends share. Not a public interface."""
