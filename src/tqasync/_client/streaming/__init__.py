"""The way of a batch: offers, fetches, yields and acks."""
