import os

# Nothing here needs the Hub, and TRL would report each trainer that is made to it.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
