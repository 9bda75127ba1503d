"""The read path of a stream: takes offers, prefetches steps, yields batches and acks them."""
