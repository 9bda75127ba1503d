"""Integrations with Ray and TransferQueue. Each needs an extra; the core imports neither."""
