"""Reports and restores saved positions, for `state_dict` and `load_state_dict`."""
