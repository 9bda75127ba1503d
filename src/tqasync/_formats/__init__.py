"""The files that outlive a controller. docs/formats.md describes each."""
