"""The built-in storage backends. Each registers its URL schemes as any plugin would."""
