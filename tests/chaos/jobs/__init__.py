"""The programs that a run injects faults into. They use the queue as a user would."""
