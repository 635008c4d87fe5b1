"""What `tensorrt.plugin` offers, on top of GlassRT's own plugins."""
