import os

# The oracle's newer releases report their use over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
