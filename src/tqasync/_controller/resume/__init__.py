"""The rules for `state_dict` and `load_state_dict`."""
