"""Bridges to other systems. Each needs an extra, and the core imports none of them."""
