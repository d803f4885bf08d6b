"""Vision-language families, and the processing of their media."""
