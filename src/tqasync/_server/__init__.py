"""The servers of a controller and of a storage unit. They never import torch."""
